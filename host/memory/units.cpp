#include "memory/units.h"

#include <torch/csrc/autograd/graph_task.h>

#include "util/watchdog.h"

namespace gesso {

Units::Units(std::vector<Block> units) : units_(std::move(units)), used_in_backward_(units_.size()) {
  for (int64_t i = 0; i < std::ssize(units_); ++i) {
    for (WeightState* weight : units_[i].weights) {
      weight->residence = this;
      unit_of_[weight] = i;
    }
  }
}

void Units::await(Arrival& arrival) {
  if (arrival.wait) std::exchange(arrival.wait, nullptr)();
}

void Units::drop_unless(const std::function<bool(int64_t)>& needed) {
  for (auto entry = present_.begin(); entry != present_.end();) {
    if (!needed(entry->first)) std::ranges::for_each(entry->second, await);
    entry = needed(entry->first) ? std::next(entry) : present_.erase(entry);
  }
}

void Units::release() {
  drop_unless([](int64_t) { return false; });
}

void Units::start(int64_t unit, const Unit& weights) {
  std::list<Arrival>& arrivals = present_[unit];
  Unit missing;
  std::ranges::copy_if(weights, std::back_inserter(missing), [&](const WeightState* weight) {
    return std::ranges::none_of(arrivals, [&](const Arrival& arrival) { return arrival.tensors.contains(weight); });
  });
  if (missing.empty()) return;
  arrivals.push_back(bring(missing));
  note_progress();
}

int64_t Units::before(int64_t unit) const {
  for (--unit; unit >= 0 && units_[unit].forward_only;) --unit;
  return unit;
}

Stored Units::fetch(const WeightState& weight) {
  const at::NoGradGuard no_grad;
  const int64_t current = unit_of_.at(&weight);
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  WeightState* const own = *std::ranges::find(units_[current].weights, &weight);
  if (in_backward && std::ranges::count(used_in_backward_[current], own) == 0)
    used_in_backward_[current].push_back(own);

  // At either end the direction turns: to backward, or to the next micro-batch's forward.
  const int64_t last = std::ssize(units_) - 1;
  const bool goes_back = in_backward ? before(current) >= 0 : current == last;
  const int64_t ahead = in_backward && current > 0 ? 0 : std::min(current + 1, last);
  const int64_t next = goes_back ? std::max<int64_t>(0, before(current)) : ahead;
  const auto wanted = [&](int64_t unit, bool backward) -> const Unit& {
    return backward && !used_in_backward_[unit].empty() ? used_in_backward_[unit] : units_[unit].weights;
  };
  drop_unless([&](int64_t unit) { return unit == current || unit == next; });
  start(current, wanted(current, in_backward));
  if (in_backward || !goes_back) start(next, wanted(next, goes_back));

  Arrival& arrival =
      *std::ranges::find_if(present_.at(current), [&](const Arrival& one) { return one.tensors.contains(&weight); });
  await(arrival);
  return arrival.tensors.at(&weight);
}

}  // namespace gesso
