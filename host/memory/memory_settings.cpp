#include "memory/memory_settings.h"

#include <algorithm>
#include <cmath>

namespace gesso {
namespace {

using Needs = std::function<Bytes(const MemorySettings&)>;

/// Gradient checkpointing as one count, which goes on past the number of blocks as selective ones become full ones.
int64_t top_level(const MemoryChoices& space) {
  return space.checkpointed.most * (space.selective == MemoryChoices::Selective::first ? 2 : 1);
}

MemorySettings with_level(const MemoryChoices& space, MemorySettings settings, int64_t level) {
  settings.checkpointed = std::min(level, space.checkpointed.most);
  settings.selective = space.selective == MemoryChoices::Selective::never ? 0 : 2 * settings.checkpointed - level;
  return settings;
}

/// Every combination of the settings that are not counts, with the counts at their least.
std::vector<MemorySettings> combinations(const MemoryChoices& space) {
  std::vector<MemorySettings> all{with_level(space, {.swapped = space.swapped.least}, space.checkpointed.least)};
  const auto vary = [&](auto member, const auto& values) {
    std::vector<MemorySettings> varied;
    for (MemorySettings settings : all) {
      for (const auto& value : values) {
        settings.*member = value;
        varied.push_back(settings);
      }
    }
    all = varied;
  };
  vary(&MemorySettings::quantize, space.quantize);
  vary(&MemorySettings::micro_batch, space.micro_batches);
  vary(&MemorySettings::offload_activations, space.offload_activations);
  vary(&MemorySettings::mapped, space.mapped);
  vary(&MemorySettings::optimizer_on_host, space.optimizer_on_host);
  std::erase_if(all, [&](const MemorySettings& settings) {
    return settings.swapped > 0 && space.swap_needs_optimizer_on_host && !settings.optimizer_on_host;
  });
  return all;
}

MemorySettings with_swapped(MemorySettings settings, int64_t blocks) {
  settings.swapped = blocks;
  return settings;
}

int64_t most_swapped(const MemoryChoices& space, const MemorySettings& settings) {
  return space.swap_needs_optimizer_on_host && !settings.optimizer_on_host ? 0 : space.swapped.most;
}

class Search {
 public:
  Search(const MemoryChoices& space, const Budgets& budgets, const Needs& needs,
         const std::function<double(const MemorySettings&)>& cost)
      : space_(space), budgets_(budgets), needs_(needs), cost_(cost) {}

  std::optional<MemorySettings> run() && {
    std::vector<MemorySettings> starts = combinations(space_);
    std::ranges::stable_sort(starts, {}, cost_);
    // A good fit that is found early rules most of the others out. If the cheapest start needs more than checkpointing,
    // the best is probably one that stays cheap with its blocks swapped.
    if (!starts.empty() && !offer(starts[0]) && !checkpointing(starts[0])) {
      std::ranges::stable_sort(starts, {}, [&](const MemorySettings& start) {
        return cost_(with_swapped(with_level(space_, start, top_level(space_)), most_swapped(space_, start)));
      });
    }
    for (const MemorySettings& start : starts) {
      if (!could_win(start) || offer(start)) continue;
      const int64_t all = most_swapped(space_, start);
      // Checkpoint only; swap all and checkpoint what is still needed; checkpoint all and swap what is still needed.
      if (const auto level = checkpointing(start)) offer(with_level(space_, start, *level));
      if (all == start.swapped) continue;
      const int64_t needed = checkpointing(with_swapped(start, all)).value_or(top_level(space_));
      for (const int64_t level : {needed, std::max(needed, space_.checkpointed.most), top_level(space_)}) {
        const auto swapping = [&](int64_t blocks) { return with_swapped(with_level(space_, start, level), blocks); };
        if (const auto fewest = raise(swapping, {start.swapped, all})) offer(swapping(*fewest));
      }
    }
    return best_;
  }

 private:
  bool could_win(const MemorySettings& settings) const { return !best_ || cost_(settings) < cost_(*best_); }

  bool offer(const MemorySettings& settings) {
    const bool fits = budgets_.hold(needs_(settings));
    if (fits && could_win(settings)) best_ = settings;
    return fits;
  }

  std::optional<int64_t> checkpointing(const MemorySettings& from) const {
    return raise([&](int64_t level) { return with_level(space_, from, level); },
                 {space_.checkpointed.least, top_level(space_)});
  }

  /// Negative if the device has room to spare.
  double excess(const MemorySettings& settings) const {
    const Bytes needed = needs_(settings);
    const auto over = [](int64_t bytes, std::optional<int64_t> budget) {
      return budget ? static_cast<double>(bytes - *budget) : -1e18;
    };
    return std::max(over(needed.device, budgets_.device), over(needed.device + needed.host, budgets_.both));
  }

  /// The least count at which the device has room. Memory is close to linear in it, so each guess is interpolated.
  /// Nothing if there is none, or if it would cost more than the best so far.
  std::optional<int64_t> raise(const std::function<MemorySettings(int64_t)>& with, Range counts) const {
    auto [low, high] = counts;
    if (!could_win(with(low))) return std::nullopt;
    while (!could_win(with(high))) --high;
    if (excess(with(high)) > 0) return std::nullopt;
    if (excess(with(low)) <= 0) return low;
    for (int round = 0; high - low > 1; ++round) {
      const double too_much = excess(with(low));
      const double share = round % 3 == 2 ? 0.5 : too_much / (too_much - excess(with(high)));
      const int64_t guess =
          std::clamp(low + static_cast<int64_t>(std::ceil(share * static_cast<double>(high - low))), low + 1, high - 1);
      (excess(with(guess)) > 0 ? low : high) = guess;
    }
    return high;
  }

  const MemoryChoices& space_;
  const Budgets& budgets_;
  const Needs& needs_;
  const std::function<double(const MemorySettings&)>& cost_;
  std::optional<MemorySettings> best_;
};

}  // namespace

bool Budgets::hold(const Bytes& needed) const {
  const auto within = [](int64_t bytes, std::optional<int64_t> budget) { return !budget || bytes <= *budget; };
  return within(needed.device, device) && within(needed.host, host) && within(needed.device + needed.host, both);
}

std::optional<MemorySettings> cheapest_fit(const MemoryChoices& space, const Budgets& budgets, const Needs& needs,
                                           const std::function<double(const MemorySettings&)>& cost) {
  return Search(space, budgets, needs, cost).run();
}

MemorySettings leanest(const MemoryChoices& space, const Budgets& budgets, const Needs& needs) {
  std::vector<MemorySettings> extremes;
  for (MemorySettings settings : combinations(space)) {
    if (settings.micro_batch != std::ranges::min(space.micro_batches)) continue;
    settings = with_level(space, settings, top_level(space));
    extremes.insert(extremes.end(), {settings, with_swapped(settings, most_swapped(space, settings))});
  }
  return std::ranges::min(extremes, {}, [&](const MemorySettings& settings) {
    const Bytes needed = needs(settings);
    return std::pair(std::max<int64_t>(0, needed.host - budgets.host.value_or(needed.host)), needed.device);
  });
}

}  // namespace gesso
