#include "memory/units.h"

#include <torch/csrc/autograd/graph_task.h>

#include "util/watchdog.h"

namespace gesso {

Units::Units(std::vector<Unit> units) : units_(std::move(units)) {
  for (int64_t i = 0; i < std::ssize(units_); ++i) {
    for (WeightState* weight : units_[i]) {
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
    if (!needed(entry->first)) await(entry->second);
    entry = needed(entry->first) ? std::next(entry) : present_.erase(entry);
  }
}

void Units::release() {
  drop_unless([](int64_t) { return false; });
}

Stored Units::fetch(const WeightState& weight) {
  const at::NoGradGuard no_grad;
  const int64_t current = unit_of_.at(&weight);
  const int64_t next = current + (torch::autograd::get_current_graph_task_id() < 0 ? 1 : -1);
  drop_unless([&](int64_t unit) { return unit == current || unit == next; });
  for (const int64_t unit : {current, next}) {
    if (unit < 0 || unit >= std::ssize(units_) || present_.contains(unit)) continue;
    present_.emplace(unit, bring(units_[unit]));
    note_progress();
  }
  await(present_.at(current));
  return present_.at(current).tensors.at(&weight);
}

}  // namespace gesso
