#pragma once

#include <cstdint>
#include <functional>

/// Runs device code on the host, with a fiber for each thread of a block.
///
/// A thread runs until it needs its warp, and a warp until it needs its block, while all others stand still. Every
/// other block takes its threads in the reverse order. Code that lacks a barrier therefore reads what is not written
/// yet, or is overwritten already. A shuffle or a barrier that some of its threads never reach ends the program.
namespace warps {

inline constexpr unsigned warp_size = 32;

struct Place {
  unsigned block = 0, thread = 0;
};

/// Of the thread that is running.
Place place();

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

/// Waits for the lanes in `mask`, and returns the bits that `lane` has given.
uint32_t exchange(uint32_t mask, uint32_t bits, unsigned lane);
void barrier();

}  // namespace warps
