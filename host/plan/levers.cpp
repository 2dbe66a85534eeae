#include "plan/levers.h"

#include <algorithm>
#include <cmath>

namespace gesso {
namespace {

using Needs = std::function<Bytes(const Levers&)>;

/// Every combination of the levers that are not counts, with the counts at their least.
std::vector<Levers> combinations(const LeverSpace& space) {
  std::vector<Levers> all{{.recomputed = space.recomputed.least, .streamed = space.streamed.least}};
  const auto vary = [&](auto lever, const auto& values) {
    std::vector<Levers> varied;
    for (Levers levers : all) {
      for (const auto& value : values) {
        levers.*lever = value;
        varied.push_back(levers);
      }
    }
    all = varied;
  };
  vary(&Levers::quantize, space.quantize);
  vary(&Levers::pass_size, space.pass_sizes);
  vary(&Levers::inputs_on_host, space.inputs_on_host);
  vary(&Levers::mapped, space.mapped);
  vary(&Levers::optimizer_on_host, space.optimizer_on_host);
  std::erase_if(all, [&](const Levers& levers) {
    return levers.streamed > 0 && space.streaming_needs_optimizer_on_host && !levers.optimizer_on_host;
  });
  return all;
}

Levers with(Levers levers, int64_t Levers::* count, int64_t value) {
  levers.*count = value;
  return levers;
}

int64_t most_streamed(const LeverSpace& space, const Levers& levers) {
  return space.streaming_needs_optimizer_on_host && !levers.optimizer_on_host ? 0 : space.streamed.most;
}

class Search {
 public:
  Search(const LeverSpace& space, const Budgets& budgets, const Needs& needs,
         const std::function<double(const Levers&)>& cost)
      : space_(space), budgets_(budgets), needs_(needs), cost_(cost) {}

  std::optional<Levers> run() && {
    std::vector<Levers> starts = combinations(space_);
    std::ranges::stable_sort(starts, {}, cost_);
    for (const Levers& start : starts) {
      if (!could_win(start) || offer(start)) continue;
      const int64_t all = most_streamed(space_, start);
      const auto recomputing = [&](const Levers& from) {
        return raise(from, &Levers::recomputed, space_.recomputed.most);
      };
      const auto streaming = [&](const Levers& from) { return raise(from, &Levers::streamed, all); };
      // Recompute only; stream all and recompute what is still needed; recompute all and stream what is still needed.
      if (const auto found = recomputing(start)) offer(*found);
      if (all == start.streamed) continue;
      const auto found = recomputing(with(start, &Levers::streamed, all));
      for (const int64_t recomputed : {found ? found->recomputed : space_.recomputed.most, space_.recomputed.most}) {
        if (const auto fewest = streaming(with(start, &Levers::recomputed, recomputed))) offer(*fewest);
      }
    }
    return best_;
  }

 private:
  bool could_win(const Levers& levers) const { return !best_ || cost_(levers) < cost_(*best_); }

  bool offer(const Levers& levers) {
    const bool fits = budgets_.hold(needs_(levers));
    if (fits && could_win(levers)) best_ = levers;
    return fits;
  }

  /// Negative if the device has room to spare.
  double excess(const Levers& levers) const {
    const Bytes needed = needs_(levers);
    const auto over = [](int64_t bytes, std::optional<int64_t> budget) {
      return budget ? static_cast<double>(bytes - *budget) : -1e18;
    };
    return std::max(over(needed.device, budgets_.device), over(needed.device + needed.host, budgets_.both));
  }

  /// The least count, up to `most`, at which the device has room. Memory is close to linear in it, so each guess is
  /// interpolated. Nothing if there is none, or if it would cost more than the best so far.
  std::optional<Levers> raise(const Levers& from, int64_t Levers::* count, int64_t most) const {
    if (!could_win(from)) return std::nullopt;
    int64_t low = from.*count;
    int64_t high = most;
    while (!could_win(with(from, count, high))) --high;
    if (excess(with(from, count, high)) > 0) return std::nullopt;
    if (excess(from) <= 0) return from;
    for (int round = 0; high - low > 1; ++round) {
      const double too_much = excess(with(from, count, low));
      const double share = round % 3 == 2 ? 0.5 : too_much / (too_much - excess(with(from, count, high)));
      const int64_t guess =
          std::clamp(low + static_cast<int64_t>(std::ceil(share * static_cast<double>(high - low))), low + 1, high - 1);
      (excess(with(from, count, guess)) > 0 ? low : high) = guess;
    }
    return with(from, count, high);
  }

  const LeverSpace& space_;
  const Budgets& budgets_;
  const Needs& needs_;
  const std::function<double(const Levers&)>& cost_;
  std::optional<Levers> best_;
};

}  // namespace

bool Budgets::hold(const Bytes& needed) const {
  const auto within = [](int64_t bytes, std::optional<int64_t> budget) { return !budget || bytes <= *budget; };
  return within(needed.device, device) && within(needed.host, host) && within(needed.device + needed.host, both);
}

std::optional<Levers> cheapest_fit(const LeverSpace& space, const Budgets& budgets, const Needs& needs,
                                   const std::function<double(const Levers&)>& cost) {
  return Search(space, budgets, needs, cost).run();
}

Levers leanest(const LeverSpace& space, const Budgets& budgets, const Needs& needs) {
  std::vector<Levers> extremes;
  for (Levers levers : combinations(space)) {
    if (levers.pass_size != std::ranges::min(space.pass_sizes)) continue;
    levers.recomputed = space.recomputed.most;
    extremes.insert(extremes.end(), {levers, with(levers, &Levers::streamed, most_streamed(space, levers))});
  }
  return std::ranges::min(extremes, {}, [&](const Levers& levers) {
    const Bytes needed = needs(levers);
    return std::pair(std::max<int64_t>(0, needed.host - budgets.host.value_or(needed.host)), needed.device);
  });
}

}  // namespace gesso
