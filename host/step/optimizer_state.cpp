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
  for (Trained& one : trained_) {
    const Tensor value = parameter(one).value;
    one.state = config.optimizer.component->initial_state(value, config.optimizer.options);
    one.average_on_host = setup_.on_host || config.train.ema_on_host;
    if (config.train.ema_decay > 0)
      one.average =
          one.average_on_host ? moved_to_host(value.to(at::kFloat)) : value.to(at::kFloat, false, /*copy=*/true);
    if (setup_.fixed_gradients) gradient_of(one);
    if (!one.shard && (setup_.on_host || setup_.arrived)) on_gradient(one.leaf, [this, &one] { note_gradient(one); });
    if (!setup_.on_host) continue;
    for (auto& [name, tensor] : one.state) tensor = moved_to_host(tensor);
    one.gradient = host_empty(value.sizes(), value.scalar_type(), setup_.device);
  }
}

void OptimizerState::note_gradient(Trained& trained) {
  if (setup_.on_host) move_gradient_to_host(trained);
  if (setup_.arrived) setup_.arrived(&trained - trained_.data());
}

void OptimizerState::add_gradient(size_t index, const Tensor& gradient) {
  Trained& one = trained_[index];
  Tensor& kept = one.leaf.mutable_grad();
  kept = kept.defined() ? kept.add_(gradient) : gradient.to(one.value.scalar_type());
  if (setup_.on_host) move_gradient_to_host(one);
}

void OptimizerState::replace_gradient(size_t index, const Tensor& gradient) {
  Trained& one = trained_[index];
  one.norm.reset();
  one.leaf.grad().defined() ? void(one.leaf.grad().copy_(gradient)) : add_gradient(index, gradient);
}

// The device does the adding, so the host never has to wait for it.
void OptimizerState::move_gradient_to_host(Trained& trained) const {
  const Tensor gradient = std::exchange(trained.leaf.mutable_grad(), {});
  if (trained.norm.defined()) gradient.add_(to_device(trained.gradient, setup_.device));
  trained.norm = at::linalg_vector_norm(gradient, 2, {}, false, at::kFloat);
  trained.gradient.copy_(gradient, /*non_blocking=*/true);
}

// A weight that does not reach the output has no gradient, and gets zeros.
Tensor OptimizerState::gradient_of(Trained& trained) const {
  if (trained.norm.defined()) return to_device(trained.gradient, setup_.device);
  if (trained.leaf.grad().defined()) return trained.leaf.grad();
  Tensor zeros = at::zeros(trained.value.sizes(), trained.leaf.options());
  if (!setup_.on_host) trained.leaf.mutable_grad() = zeros;
  return zeros;
}

TensorMap OptimizerState::values() const {
  TensorMap all;
  for (const Trained& one : trained_) all[one.name] = one.value;
  return all;
}

TensorMap OptimizerState::gradients() {
  TensorMap all;
  for (Trained& one : trained_) all[one.name] = gradient_of(one);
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

Tensor OptimizerState::squared_norm(const std::function<bool(const Trained&)>& counts) {
  Tensors norms{at::zeros({}, at::device(setup_.device))};
  Tensors present;
  for (const Trained& one : trained_) {
    if (!counts(one) || one.value.numel() == 0) continue;
    if (one.norm.defined()) norms.push_back(one.norm);
    if (one.leaf.grad().defined()) present.push_back(one.leaf.grad());
  }
  if (!present.empty()) std::ranges::copy(at::_foreach_norm(present, 2, at::kFloat), std::back_inserter(norms));
  return at::stack(norms).square().sum();
}

void OptimizerState::drop_gradients() {
  Tensors kept;
  for (Trained& one : trained_) {
    one.norm.reset();
    setup_.fixed_gradients ? kept.push_back(one.leaf.grad()) : one.leaf.mutable_grad().reset();
  }
  if (!kept.empty()) at::_foreach_zero_(kept);
}

void OptimizerState::pretend_gradients() {
  for (Trained& one : trained_) setup_.on_host ? one.norm = at::zeros({}, at::device(setup_.device)) : gradient_of(one);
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

void OptimizerState::finish(const Trained& trained, const Parameter& stepped, int64_t applied) const {
  if (trained.value_on_host) trained.value.copy_(stepped.value, /*non_blocking=*/true);
  for (const auto& [name, tensor] : setup_.on_host ? trained.state : TensorMap())
    tensor.copy_(stepped.state.at(name), true);
  if (!trained.average.defined()) return;
  const Tensor used = config_.optimizer.component->averaged(stepped, config_.optimizer.options);
  const Tensor average = trained.average_on_host ? to_device(trained.average, setup_.device) : trained.average;
  average.lerp_((used.defined() ? used : stepped.value).to(at::kFloat),
                1 - ema_decay(config_.train.ema_decay, applied));
  if (trained.average_on_host) trained.average.copy_(average, true);
}

void OptimizerState::step(double factor, const std::vector<double>& rates, Counters& counters) {
  const at::NoGradGuard no_grad;
  const int64_t largest = std::ranges::max_element(trained_, {}, &Trained::padded_values)->padded_values();
  Random random(config_.train.seed, Purpose::rounding, ++counters.applied);
  for (auto next = trained_.begin(); next != trained_.end(); note_progress()) {
    Update update{.number = counters.applied, .numbers = counters.optimizer, .sum_over_ranks = [&](const Tensor& x) {
                    setup_.shards.sum(x.view(-1))();
                  }};
    auto first = next;
    Tensors gradients;
    for (int64_t values = 0; next != trained_.end() && (!setup_.on_host || values + next->padded_values() <= largest);
         values += next++->padded_values()) {
      Parameter& added = update.parameters.emplace_back(parameter(*next));
      added.gradient = gradients.emplace_back(gradient_of(*next));
      added.rate = rates.at(next->trainable);
      added.seed = random.next();
    }
    if (factor != 1) at::_foreach_mul_(gradients, factor);
    if (const double most = config_.train.max_grad_value; most > 0) {
      at::_foreach_clamp_min_(gradients, -most);
      at::_foreach_clamp_max_(gradients, most);
    }
    config_.optimizer.component->step(update, config_.optimizer.options);
    for (const Parameter& stepped : update.parameters) finish(*first++, stepped, update.number);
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
