#pragma once

#include <cstdint>

/// LibTorch's caching allocator.
namespace gesso::gpu_allocator {

/// Caps it at a share of the GPU. The first call also tries expandable segments, and does without them if they fail.
void start(int gpu, double share);

/// Whether it has expandable segments, or is going to as far as is known.
bool expands();

}  // namespace gesso::gpu_allocator
