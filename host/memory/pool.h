#pragma once

#include <cstdint>

/// The CPU as a device: all host tensors come from one counted pool. It keeps large freed buffers for reuse, because
/// the system's page faults cost more than most kernels, but never so many that it holds more than its peak.
namespace gesso::pool {

/// Makes it LibTorch's CPU allocator.
void install();

int64_t peak_bytes();
void restart_peak();

/// Returns the kept buffers to the system.
void release_unused();

}  // namespace gesso::pool
