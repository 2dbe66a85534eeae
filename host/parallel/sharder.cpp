#include "parallel/sharder.h"

#include <gesso/error.h>
#include <torch/csrc/autograd/graph_task.h>

#include <set>

#include "util/watchdog.h"

namespace gesso {
namespace {

[[noreturn]] void out_of_order(const WeightState& weight) {
  fail("FSDP needs a model to use its wrapped blocks once, in the order in which it declares them, but ",
       weight.stored[0].name, " is used out of turn. Leave its class out of distributed.wrap.");
}

}  // namespace

Sharder::Sharder(std::vector<Unit> units, Group group, bool reshard, int64_t evaluations, at::Device device,
                 TakeGradient take)
    : units_(std::move(units)), group_(std::move(group)), device_(device), take_(std::move(take)) {
  for (int64_t unit = 0; unit < std::ssize(units_); ++unit) {
    for (size_t tensor = 0; WeightState * weight : units_[unit]) {
      weights_.emplace_back(weight)->residence = this;
      positions_[weight] = {.unit = unit, .tensor = tensor};
      tensor += weight->scales.defined() ? 2 : 1;
    }
  }
  make_schedule(reshard, evaluations);
}

// Unit 0 stays for the whole micro-batch. While a block computes, the next is gathered and the last one's gradients
// leave.
void Sharder::make_schedule(bool reshard, int64_t evaluations) {
  const auto count = std::ssize(units_);
  const auto add = [&](Verb verb, int64_t block) {
    if (block > 0 && block < count) schedule_.push_back({verb, block});
  };
  schedule_.push_back({Verb::gather, 0});
  for (int64_t forward = 0; forward <= evaluations; ++forward) {
    if (reshard && forward > 0) add(Verb::drop, count - 1);
    std::vector<size_t>& before = before_forward_.emplace_back();
    for (int64_t unit = 0; unit < count; ++unit) {
      if (reshard) add(Verb::drop, unit - 1);
      if (reshard || forward == 0) add(Verb::gather, unit + 1);
      before.push_back(schedule_.size());
    }
  }
  before_backward_.resize(count);
  for (int64_t unit = count - 1; unit >= 0; --unit) {
    add(Verb::drop, unit + 1);
    if (reshard) add(Verb::gather, unit - 1);
    add(Verb::reduce, unit + 1);
    if (unit > 0) before_backward_[unit] = schedule_.size();
  }
  schedule_.insert(schedule_.end(), {{Verb::drop, 0}, {Verb::reduce, 0}});
}

void Sharder::drop_unless(const std::function<bool(int64_t)>& needed) {
  for (auto entry = present_.begin(); entry != present_.end();) {
    if (!needed(entry->first)) entry->second.await();
    entry = needed(entry->first) ? std::next(entry) : present_.erase(entry);
  }
}

void Sharder::deliver() {
  if (auto arriving = std::exchange(reducing_, std::nullopt)) arriving->deliver(take_);
}

void Sharder::reduce(const Unit& unit) {
  if (unit.empty() || !unit[0]->leaf.defined()) return;
  deliver();
  reducing_.emplace(unit, group_, device_);
}

// An action that runs out of memory does so before its collective, and counts as not done.
void Sharder::advance(size_t end) {
  for (; *done_ < end; ++*done_, note_progress()) {
    const Action action = schedule_[*done_];
    if (action.verb == Verb::gather) present_.emplace(action.unit, start(action.unit));
    if (action.verb == Verb::drop) drop_unless([&](int64_t unit) { return unit != action.unit; });
    if (action.verb == Verb::reduce) reduce(units_[action.unit]);
  }
}

void Sharder::begin_micro_batch() {
  release();
  done_ = 0;
}

void Sharder::finish_micro_batch() {
  if (!done_) return;
  const at::NoGradGuard no_grad;
  advance(schedule_.size());
  deliver();
  done_.reset();
  for (WeightState* weight : weights_) {
    if (weight->leaf.defined() && std::exchange(weight->leaf.mutable_grad(), {}).defined()) out_of_order(*weight);
  }
}

Gathering Sharder::start(int64_t request) const {
  if (request < std::ssize(units_)) return gather_weights(units_[request], group_, device_);
  const WeightState& weight = *weights_[request - units_.size()];
  return {{{weight.value, rows_of(weight.shape, group_.rank(), group_.size()), weight.value.scalar_type()}},
          group_,
          device_};
}

bool Sharder::ask(int64_t first, int64_t second) {
  const Shape all = group_.exchange(Shape{first, second});
  std::set<int64_t> requests(all.begin(), all.end());
  requests.erase(nothing);
  try {
    for (const int64_t request : requests) {
      Gathering gathering = start(request);
      request == first || request == second ? void(present_.emplace(request, std::move(gathering))) : gathering.await();
      note_progress();
    }
  } catch (const std::exception& error) {
    group_.end_run(error);
  }
  return !requests.empty();
}

void Sharder::ask_for_unit(int64_t unit) {
  const int64_t next = unit > 0 && unit + 1 < std::ssize(units_) ? unit + 1 : unit;
  if (unit > 0) drop_unless([&](int64_t other) { return other == 0 || other == unit || other == next; });
  const auto missing = [&](int64_t one) { return present_.contains(one) ? nothing : one; };
  if (missing(unit) != nothing || missing(next) != nothing) ask(missing(unit), missing(next));
}

void Sharder::serve() {
  const at::NoGradGuard no_grad;
  release();
  while (ask(nothing, nothing)) {
  }
}

void Sharder::release() {
  if (!done_) drop_unless([](int64_t) { return false; });
}

Stored Sharder::fetch(const WeightState& weight) {
  const at::NoGradGuard no_grad;
  const auto [unit, tensor] = positions_.at(&weight);
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  done_ ? advance((in_backward ? before_backward_ : before_forward_[forward_])[unit]) : ask_for_unit(unit);
  if (!present_.contains(unit)) out_of_order(weight);
  const Tensors& whole = present_.at(unit).result();
  return {whole[tensor], weight.scales.defined() ? whole[tensor + 1] : Tensor()};
}

Tensor Sharder::whole_value(const WeightState& weight) {
  const at::NoGradGuard no_grad;
  const int64_t request = std::ssize(units_) + (std::ranges::find(weights_, &weight) - weights_.begin());
  drop_unless([&](int64_t other) { return other == request; });
  if (!present_.contains(request)) ask(request, nothing);
  return present_.at(request).result()[0];
}

}  // namespace gesso
