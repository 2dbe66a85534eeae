#include <ATen/DeviceAccelerator.h>

#include <random>

#include "memory/activation_offload.h"
#include "memory/gpu_allocator.h"
#include "plan/allocator_model.h"
#include "support.h"

using namespace gesso;

TEST_CASE("a tensor comes back whole from the host, in however many pieces it waits there") {
  ActivationOffload offload(test::device().get(), /*ahead=*/true);
  std::vector<std::pair<Tensor, Offloaded>> waiting;
  for (const int64_t rows : {1, 1024, 2500}) {
    const Tensor x = at::randn({1024, rows}).to(test::device().get()).t();
    waiting.emplace_back(x, offload({x, -x})).second.settle();
  }
  for (; !waiting.empty(); waiting.pop_back()) {
    const auto& [x, offloaded] = waiting.back();
    CHECK(at::stack(offloaded.give_back()).equal(at::stack({x, -x})));
  }
}

// It needs a GPU, and a process of its own.
TEST_CASE("the model of the allocator holds what a GPU's does" * doctest::test_suite("allocator") * doctest::skip()) {
  const at::Device gpu = test::device().get();
  const auto reserved = [&] { return at::accelerator::getDeviceStats(gpu.index()).reserved_bytes[0].current; };
  AllocatorModel model(gpu_allocator::expands());
  std::vector<std::pair<Tensor, AllocatorModel::Block>> live;
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int turn = 0; turn < 3000; ++turn) {
    if (live.empty() || random() % 100 < (turn < 1500 ? 58 : 45)) {
      const auto bytes = static_cast<int64_t>(1 + random() % (uint64_t{1} << (12 + random() % 16)));
      live.emplace_back(at::empty({bytes}, at::device(gpu).dtype(at::kByte)), model.take(bytes));
    } else {
      std::swap(live[random() % live.size()], live.back());
      model.give_back(live.back().second);
      live.pop_back();
    }
    REQUIRE(model.held_bytes() == reserved());
  }
  const int64_t before = reserved();
  model.release_unused();
  at::accelerator::emptyCache();
  CHECK(model.held_bytes() == reserved());
  CHECK(reserved() < before);
}
