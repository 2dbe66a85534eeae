// Where `OptimizerState` keeps the gradients between backward and the step.

#include "memory/transfer.h"
#include "step/optimizer_state.h"

namespace gesso {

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

// The device does the adding, on the side stream, so neither the host nor backward waits for the earlier gradient. As
// many values as the largest tensor has may be on their way.
void OptimizerState::move_gradient_to_host(Trained& trained) {
  const Tensor gradient = std::exchange(trained.leaf.mutable_grad(), {}).contiguous();
  const Tensor earlier = trained.norm.defined() ? at::empty_like(gradient) : Tensor();
  trained.norm = at::empty({}, gradient.options().dtype(at::kFloat));
  const auto copy = [&] {
    if (earlier.defined()) gradient.add_(earlier.copy_(trained.gradient, /*non_blocking=*/true));
    at::linalg_vector_norm_out(trained.norm, gradient, 2, {}, false, at::kFloat);
    trained.gradient.copy_(gradient, /*non_blocking=*/true);
  };
  leaving_.emplace_back(std::piecewise_construct, std::tuple(&trained),
                        std::tuple(stream_, Tensors{gradient, earlier, trained.norm}, copy));
  int64_t values = 0;
  for (const auto& [one, unused] : leaving_) values += one->value.numel();
  for (; values > (setup_.copies_beside ? largest_ : 0); leaving_.pop_front())
    values -= leaving_.front().first->value.numel();
}

// A weight that does not reach the output has no gradient, and gets zeros.
Tensor OptimizerState::gradient_of(Trained& trained) {
  if (trained.norm.defined()) {
    leaving_.remove_if([&](const auto& one) { return one.first == &trained; });
    return to_device(trained.gradient, setup_.device);
  }
  if (trained.leaf.grad().defined()) return trained.leaf.grad();
  Tensor zeros = at::zeros(trained.value.sizes(), trained.leaf.options());
  if (!setup_.on_host) trained.leaf.mutable_grad() = zeros;
  return zeros;
}

TensorMap OptimizerState::gradients() {
  TensorMap all;
  for (Trained& one : trained_) all[one.name] = gradient_of(one);
  return all;
}

Tensor OptimizerState::squared_norm(const std::function<bool(const Trained&)>& counts) {
  if (setup_.flat && counts(trained_[0])) {
    const Tensor by_row = at::linalg_vector_norm(gradients_.view({-1, FlatTensors::row_length}), 2, 1);
    return by_row.dot(by_row);
  }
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
  if (setup_.flat) return void(gradients_.zero_());
  await_gradients();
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

}  // namespace gesso
