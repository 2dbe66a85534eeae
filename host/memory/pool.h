#pragma once

#include <cstdint>

/// The CPU as a device: tensors come from one counted pool, unless they are made under `OnHost`.
///
/// With GESSO_STRICT_POOL set it is as unforgiving as a GPU, for tests: buffers start and end as NaN, and arithmetic on
/// an operand from outside the pool ends the program.
namespace gesso::pool {

/// Makes it LibTorch's CPU allocator. Past `limit` it throws c10::OutOfMemoryError.
void install(int64_t limit);

bool is_strict();

int64_t peak_bytes();
void restart_peak();

/// Returns the kept buffers to the system.
void release_unused();

}  // namespace gesso::pool
