#include "warps.h"

#include <boost/context/fiber.hpp>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <span>
#include <string_view>

namespace warps {
namespace {

namespace context = boost::context;

enum class State : uint8_t { ready, in_shuffle, at_barrier, done };

/// Its fiber runs one kernel after another and never ends, so the sanitizer sees every frame return.
struct Thread {
  context::fiber fiber, scheduler;
  State state = State::done;
  uint32_t mask = 0, given = 0, received = 0;
  unsigned source = 0;
};

constexpr unsigned most_threads = 1024;
auto& all_threads = *new std::array<Thread, most_threads>();
const std::function<void()>* running = nullptr;
Place here;

/// WARPS_FAULT plants a mistake that a kernel could have, for the tests of the tests.
bool planted(std::string_view fault) {
  static const char* const name = std::getenv("WARPS_FAULT");
  return name != nullptr && fault == name;
}

[[noreturn]] void stop(const char* what) {
  std::cerr << "In block " << here.block << ", " << what << ".\n";
  std::abort();
}

void pause(State state) {
  Thread& own = all_threads[here.thread];
  own.state = state;
  own.scheduler = std::move(own.scheduler).resume();
}

void resume(Thread& thread) {
  here.thread = &thread - all_threads.data();
  if (!thread.fiber) {
    const auto serve = [&thread](context::fiber&& scheduler) -> context::fiber {
      for (thread.scheduler = std::move(scheduler);; pause(State::done)) (*running)();
    };
    thread.fiber = context::fiber(std::allocator_arg, context::fixedsize_stack(256 << 10), serve);
  }
  thread.fiber = std::move(thread.fiber).resume();
}

size_t in_turn(size_t index, size_t count) { return here.block % 2 == 0 ? index : count - 1 - index; }

/// Until each lane is at a barrier or done.
void run_warp(std::span<Thread> lanes) {
  for (;;) {
    uint32_t shuffling = 0;
    for (size_t i = 0; i < lanes.size(); ++i) {
      const size_t lane = in_turn(i, lanes.size());
      if (lanes[lane].state == State::ready) resume(lanes[lane]);
      if (lanes[lane].state == State::in_shuffle) shuffling |= 1U << lane;
    }
    if (shuffling == 0) return;
    for (Thread& lane : lanes) {
      if (lane.state != State::in_shuffle) continue;
      if ((lane.mask & ~shuffling) != 0) stop("a lane that a shuffle's mask names does not come to it");
      if ((lane.mask >> lane.source & 1) == 0) stop("a shuffle reads a lane outside its mask");
      lane.received = lanes[lane.source].given;
      lane.state = State::ready;
    }
  }
}

void run_block(std::span<Thread> threads) {
  const size_t warps = threads.size() / warp_size;
  for (auto waiting = std::ssize(threads); waiting > 0;) {
    if (waiting != std::ssize(threads)) stop("some threads wait at a barrier that others have left behind");
    for (Thread& thread : threads) thread.state = State::ready;
    for (size_t i = 0; i < warps; ++i) run_warp(threads.subspan(in_turn(i, warps) * warp_size, warp_size));
    waiting = std::ranges::count(threads, State::at_barrier, &Thread::state);
  }
}

}  // namespace

Place place() { return here; }

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (blocks == 0 || threads == 0 || threads > most_threads || threads % warp_size != 0)
    stop("a launch needs a block, of whole warps and at most 1024 threads");
  running = &kernel;
  for (here.block = 0; here.block < blocks; ++here.block) run_block(std::span(all_threads).first(threads));
}

uint32_t exchange(uint32_t mask, uint32_t bits, unsigned lane) {
  Thread& own = all_threads[here.thread];
  own.mask = mask;
  own.given = bits;
  own.source = planted("wrong-lane") && (lane ^ here.thread) % warp_size == 4 ? lane ^ 6 : lane;
  pause(State::in_shuffle);
  return own.received;
}

void barrier() {
  if (!planted("no-barrier")) pause(State::at_barrier);
}

}  // namespace warps
