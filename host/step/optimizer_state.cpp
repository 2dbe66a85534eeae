#include "step/optimizer_state.h"

#include "memory/transfer.h"
#include "step/gradient_hook.h"

namespace gesso {

OptimizerState::OptimizerState(const Config& config, std::vector<Trained> trained, Setup setup)
    : config_(config), trained_(std::move(trained)), setup_(std::move(setup)) {
  const at::NoGradGuard no_grad;
  placed_ = static_cast<const ReadsPlaces*>(config.optimizer.component->extension(ReadsPlaces::name));
  if (!setup_.on_host && placed_ == nullptr)
    ahead_ = static_cast<const StepsAhead*>(config.optimizer.component->extension(StepsAhead::name));
  if (setup_.on_host || config.train.ema_on_host) stream_ = side_stream(setup_.device);
  if (setup_.flat) flatten();
  for (Trained& one : trained_) {
    largest_ = std::max(largest_, one.padded_values());
    const Tensor value = parameter(one).value;
    one.state = initial_state(value, one.place);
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

TensorMap OptimizerState::initial_state(const Tensor& value, const ParameterPlace& place) const {
  const Chosen<Optimizer>& optimizer = config_.optimizer;
  return placed_ != nullptr ? placed_->initial_state_at(value, place, optimizer.options)
                            : optimizer.component->initial_state(value, optimizer.options);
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
      return initial_state(at::empty(shape, one.value.options().device(at::kMeta)), one.place);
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
