#include <doctest/doctest.h>

#include <algorithm>
#include <iostream>
#include <sstream>

#include "memory/memory_settings.h"
#include "report/pace.h"
#include "util/random.h"
#include "util/watchdog.h"

using namespace gesso;

namespace {

/// A made-up model whose blocks are of uneven sizes.
struct Toy {
  explicit Toy(Random& random) {
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random.next() % most); };
    const int64_t blocks = up_to(14);
    for (int64_t i = 0; i < blocks; ++i) {
      weights.push_back(weights.back() + 4 * up_to(100));
      activations.push_back(activations.back() + 10 + up_to(100));
    }
    optimizer = up_to(2000);
    bus_cost = random.uniform() * 2;
    space = {.quantize = {"none", "int8"},
             .micro_batches = {4, 2, 1},
             .checkpointed = {0, blocks},
             .swapped = {0, blocks},
             .offload_activations = {false, true},
             .mapped = {false, true},
             .optimizer_on_host = {false, true},
             .swap_needs_optimizer_on_host = up_to(2) == 1};
    if (up_to(3) == 1) space.quantize = {"none"};
    if (up_to(4) == 1) space.checkpointed.least = space.checkpointed.most = up_to(blocks);
    if (up_to(4) == 1) space.swapped.least = space.swapped.most = up_to(blocks + 1) - 1;
    if (space.checkpointed.least == 0 && up_to(2) == 1) space.selective = MemoryChoices::Selective::first;
  }

  Bytes needs(const MemorySettings& settings) const {
    const int64_t shrink = settings.quantize == "none" ? 1 : 2;
    const int64_t inputs = 5 * settings.checkpointed * settings.micro_batch;
    const int64_t kept = 3 * settings.selective * settings.micro_batch;
    Bytes bytes{.device = (weights.back() - weights[settings.swapped]) / shrink + (settings.swapped > 0 ? 300 : 0) +
                          (activations.back() - activations[settings.checkpointed]) * settings.micro_batch + kept,
                .host = settings.mapped ? 0 : weights[settings.swapped] / shrink};
    (settings.offload_activations ? bytes.host : bytes.device) += inputs;
    (settings.optimizer_on_host ? bytes.host : bytes.device) += optimizer;
    return bytes;
  }

  double cost(const MemorySettings& settings) const {
    const auto counts = static_cast<double>(settings.checkpointed) - static_cast<double>(settings.selective) / 2 +
                        bus_cost * static_cast<double>(settings.swapped) * (settings.mapped ? 3 : 1);
    return (20 + counts + 4 / static_cast<double>(settings.micro_batch) + (settings.offload_activations ? 1 : 0) +
            (settings.optimizer_on_host ? 5 : 0)) *
           (settings.quantize == "none" ? 1 : 1.2);
  }

  std::vector<MemorySettings> everything() const {
    std::vector<MemorySettings> all;
    for (const std::string& quantize : space.quantize) {
      for (const int64_t size : space.micro_batches) {
        for (int64_t checkpointed = space.checkpointed.least; checkpointed <= space.checkpointed.most; ++checkpointed) {
          for (int64_t choice = 8 * space.swapped.least; choice < 8 * (space.swapped.most + 1); ++choice) {
            all.push_back(
                {quantize, size, checkpointed, (choice & 1) != 0, choice / 8, (choice & 2) != 0, (choice & 4) != 0});
          }
        }
      }
    }
    for (size_t i = 0, count = all.size(); i < count && space.selective == MemoryChoices::Selective::first; ++i) {
      while (all[i].checkpointed == space.checkpointed.most && all[i].selective < all[i].checkpointed) {
        all.push_back(all[i]);
        ++all[i].selective;
      }
      all[i].selective = all[i].checkpointed;
    }
    std::erase_if(all, [&](const MemorySettings& one) {
      return one.swapped > 0 && space.swap_needs_optimizer_on_host && !one.optimizer_on_host;
    });
    return all;
  }

  std::vector<int64_t> weights{0}, activations{0};  ///< running totals
  int64_t optimizer = 0;
  double bus_cost = 0;
  MemoryChoices space;
};

}  // namespace

TEST_CASE("the choice is allowed, fits if anything does, and is close to the cheapest of all") {
  for (int64_t seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    Random random(seed, Purpose::order, 0);
    const Toy toy(random);
    const Budgets budgets{.device = 100 + random.next() % 5000, .host = random.next() % 5000};
    const auto needs = [&](const MemorySettings& settings) { return toy.needs(settings); };
    const auto cost = [&](const MemorySettings& settings) { return toy.cost(settings); };
    std::vector<MemorySettings> fitting = toy.everything();
    std::erase_if(fitting, [&](const MemorySettings& settings) { return !budgets.hold(needs(settings)); });

    const auto chosen = cheapest_fit(toy.space, budgets, needs, cost);
    REQUIRE(chosen.has_value() == !fitting.empty());
    if (!chosen) {
      CHECK(!budgets.hold(needs(leanest(toy.space, budgets, needs))));
      continue;
    }
    CHECK(std::ranges::count(fitting, *chosen) == 1);
    CHECK(cost(*chosen) <= 1.2 * cost(std::ranges::min(fitting, {}, cost)));
    const MemorySettings cheapest = std::ranges::min(toy.everything(), {}, cost);
    CHECK((!budgets.hold(needs(cheapest)) || cost(*chosen) == cost(cheapest)));
  }
}

TEST_CASE("a slow spell gets one warning, and a slow start, a single slow update or a short one gets none") {
  const auto warnings = [](std::optional<double> predicted, const std::vector<std::pair<double, double>>& steps) {
    Pace pace(predicted);
    std::string all;
    for (const auto& [seconds, share] : steps) all += pace.add(seconds, share).value_or("").substr(0, 45);
    return all;
  };
  CHECK(warnings(1, {{30, 1}, {1.3, 1}, {9, 1}, {0.2, 0.1}, {1.3, 1}, {1.4, 1}, {1.3, 1}}).empty());
  CHECK(warnings({}, {{1.3, 1}, {49, 1}, {49, 1}, {49, 1}, {49, 1}, {49, 1}}) ==
        "A step takes 49 s, but it used to take 1.3 s.");
  CHECK(warnings(1.3, {{49, 1}, {49, 1}, {49, 1}, {49, 1}}) == "A step takes 49 s, but this device's speed pr");
}

TEST_CASE("a phase that makes no progress says where it is") {
  std::ostringstream printed;
  auto* const usual = std::cerr.rdbuf(printed.rdbuf());
  note_activity("reading a slow disk");
  {
    const Watchdog watchdog(std::chrono::milliseconds(10));
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
  }
  std::cerr.rdbuf(usual);
  CHECK(printed.str().starts_with("warning: Still reading a slow disk, with no progress"));
}
