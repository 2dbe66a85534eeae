#include "step/optimizer_state.h"

#include "memory/transfer.h"
#include "step/gradient_hook.h"
#include "util/random.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

/// As in diffusers, the average forgets quickly at first, so that a short run's is not mostly the untrained model.
double ema_decay(double most, int64_t applied) {
  const auto done = static_cast<double>(applied - 1);
  return applied == 1 ? 0 : std::min(most, (1 + done) / (10 + done));
}

}  // namespace

OptimizerState::OptimizerState(const Config& config, std::vector<Trained> trained, Setup setup)
    : config_(config), trained_(std::move(trained)), setup_(std::move(setup)) {
  const at::NoGradGuard no_grad;
  if (!setup_.on_host && config.train.max_grad_value == 0)
    ahead_ = static_cast<const StepsAhead*>(config.optimizer.component->extension(StepsAhead::name));
  if (setup_.on_host) stream_ = side_stream(setup_.device);
  if (setup_.flat) flatten();
  for (Trained& one : trained_) {
    largest_ = std::max(largest_, one.padded_values());
    const Tensor value = parameter(one).value;
    one.state = config.optimizer.component->initial_state(value, config.optimizer.options);
    one.average_on_host = setup_.on_host || config.train.ema_on_host;
    if (config.train.ema_decay > 0 && !averages_.defined())
      one.average =
          one.average_on_host ? moved_to_host(value.to(at::kFloat)) : value.to(at::kFloat, false, /*copy=*/true);
    if (setup_.fixed_gradients) gradient_of(one);
    if (!one.shard && (setup_.on_host || setup_.arrived)) on_gradient(one.leaf, [this, &one] { note_gradient(one); });
    if (!setup_.on_host) continue;
    for (auto& [name, tensor] : one.state) tensor = moved_to_host(tensor);
    one.gradient = host_empty(value.sizes(), value.scalar_type(), setup_.device);
  }
  uses_other_values_ = averages_.defined() &&
                       config.optimizer.component->averaged(parameter(trained_[0]), config.optimizer.options).defined();
}

// An adapter keeps its tensors, which get new memory.
void OptimizerState::flatten() {
  std::vector<Shape> shapes;
  shapes.reserve(trained_.size());
  for (const Trained& one : trained_) shapes.push_back(one.value.sizes().vec());
  const FlatTensors values(shapes, setup_.device);
  for (size_t i = 0; Trained & one : trained_) {
    one.value = values.parts[i++].copy_(one.value);
    one.leaf.set_data(one.value);
  }
  values_ = values.whole;

  const FlatTensors gradients(shapes, setup_.device);
  for (size_t i = 0; Trained & one : trained_) one.leaf.mutable_grad() = gradients.parts[i++];
  gradients_ = gradients.whole;

  if (config_.train.ema_decay == 0 || config_.train.ema_on_host) return;
  const FlatTensors averages(shapes, setup_.device);
  for (size_t i = 0; Trained & one : trained_) one.average = averages.parts[i++];
  averages_ = averages.whole.copy_(values_);
}

TensorMap OptimizerState::values() const {
  TensorMap all;
  for (const Trained& one : trained_) all[one.name] = one.value;
  return all;
}

TensorMap OptimizerState::state() const {
  TensorMap all;
  for (const auto& [name, piece] : snapshot().optimizer) all[name] = piece.tensor;
  return all;
}

// Where a shard's state lies in the whole state follows from the sizes of the state for fewer rows.
Snapshot OptimizerState::snapshot() const {
  Snapshot all;
  for (const Trained& one : trained_) {
    const auto state_for = [&](int64_t rows) {
      Shape shape = one.value.sizes().vec();
      shape[0] = std::min(rows, one.shard->whole);
      return config_.optimizer.component->initial_state(at::empty(shape, one.value.options().device(at::kMeta)),
                                                        config_.optimizer.options);
    };
    const auto like_value = [&](const Tensor& tensor) {
      return one.shard ? Piece{tensor, {{std::min(one.shard->first, one.shard->whole), one.shard->whole}}}
                       : Piece{tensor};
    };
    all.weights[one.name] = like_value(one.value);
    if (one.average.defined()) all.optimizer[one.name + "/gesso.ema"] = like_value(one.average);
    for (const auto& [name, tensor] : one.state) {
      Piece& piece = all.optimizer[concat(one.name, "/", name)] = {tensor};
      if (one.shard && tensor.dim() > 0 && state_for(0).at(name).size(0) == 0)
        piece.run = {state_for(one.shard->first).at(name).size(0), state_for(one.shard->whole).at(name).size(0)};
    }
  }
  return all;
}

Parameter OptimizerState::parameter(const Trained& trained) const {
  Parameter present{.value = trained.value_on_host ? to_device(trained.value, setup_.device) : trained.value.detach(),
                    .state = trained.state,
                    .rows = trained.shard ? trained.shard->whole : trained.value.size(0),
                    .first_row = trained.shard ? trained.shard->first : 0,
                    .is_shard = trained.shard.has_value()};
  for (auto& [name, tensor] : present.state) tensor = setup_.on_host ? to_device(tensor, setup_.device) : tensor;
  return present;
}

Update OptimizerState::empty_update(Counters& counters) const {
  return {.number = counters.applied + 1, .numbers = counters.optimizer, .sum_over_ranks = [this](const Tensor& x) {
            setup_.shards.sum(x.view(-1))();
          }};
}

Parameter OptimizerState::with_gradient(Trained& trained, const std::vector<double>& rates, uint64_t seed) {
  Parameter present = parameter(trained);
  present.gradient = gradient_of(trained);
  present.rate = rates.at(trained.trainable);
  present.seed = seed;
  return present;
}

void OptimizerState::scale_and_clamp(const Tensors& gradients, double factor) const {
  if (factor != 1) at::_foreach_mul_(gradients, factor);
  if (const double most = config_.train.max_grad_value; most > 0) {
    at::_foreach_clamp_min_(gradients, -most);
    at::_foreach_clamp_max_(gradients, most);
  }
}

void OptimizerState::store(const Trained& trained, const Parameter& stepped) const {
  if (trained.value_on_host) trained.value.copy_(stepped.value, /*non_blocking=*/true);
  for (const auto& [name, tensor] : trained.state) tensor.copy_(stepped.state.at(name), /*non_blocking=*/true);
}

void OptimizerState::move_average(const Trained& trained, const Parameter& stepped, int64_t applied) const {
  if (!trained.average.defined()) return;
  const Tensor used = config_.optimizer.component->averaged(stepped, config_.optimizer.options);
  const Tensor average = trained.average_on_host ? to_device(trained.average, setup_.device) : trained.average;
  average.lerp_((used.defined() ? used : stepped.value).to(at::kFloat),
                1 - ema_decay(config_.train.ema_decay, applied));
  if (trained.average_on_host) trained.average.copy_(average, true);
}

void OptimizerState::step(double factor, const std::vector<double>& rates, Counters& counters) {
  const at::NoGradGuard no_grad;
  Random random(config_.train.seed, Purpose::rounding, counters.applied + 1);
  for (auto next = trained_.begin(); next != trained_.end(); note_progress()) {
    Update update = empty_update(counters);
    auto first = next;
    Tensors gradients;
    for (int64_t values = 0; next != trained_.end() && (!setup_.on_host || values + next->padded_values() <= largest_);
         values += next++->padded_values())
      gradients.push_back(update.parameters.emplace_back(with_gradient(*next, rates, random.next())).gradient);
    scale_and_clamp(setup_.flat ? Tensors{gradients_} : gradients, factor);
    config_.optimizer.component->step(update, config_.optimizer.options);
    if (!setup_.on_host) continue;
    for (const Parameter& stepped : update.parameters) {
      store(*first, stepped);
      move_average(*first++, stepped, update.number);
    }
  }
  finish_step(counters);
}

void OptimizerState::step_ahead(const StepsAhead::Clipping& clipping, const std::vector<double>& rates,
                                Counters& counters) {
  const at::NoGradGuard no_grad;
  Random random(config_.train.seed, Purpose::rounding, counters.applied + 1);
  Update update = empty_update(counters);
  for (Trained& one : trained_) update.parameters.push_back(with_gradient(one, rates, random.next()));
  ahead_->step_ahead(update, clipping, config_.optimizer.options);
}

void OptimizerState::finish_step(Counters& counters) {
  const at::NoGradGuard no_grad;
  ++counters.applied;
  if (averages_.defined() && !uses_other_values_) {
    averages_.lerp_(values_, 1 - ema_decay(config_.train.ema_decay, counters.applied));
  } else if (config_.train.ema_decay > 0 && !setup_.on_host) {
    for (const Trained& one : trained_) move_average(one, parameter(one), counters.applied);
  }
  drop_gradients();
}

void OptimizerState::with_weights(Weights which, const std::function<void()>& use) const {
  const at::NoGradGuard no_grad;
  std::vector<std::pair<Tensor, Tensor>> set_aside;
  const auto restore = [&] {
    for (const auto& [value, kept] : set_aside) value.copy_(kept);
  };
  try {
    for (const Trained& one : trained_) {
      const Tensor other = which == Weights::ema
                               ? one.average
                               : config_.optimizer.component->averaged(parameter(one), config_.optimizer.options);
      if (!other.defined()) break;
      set_aside.emplace_back(one.value, moved_to_host(one.value));
      one.value.copy_(other);
    }
    use();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

}  // namespace gesso
