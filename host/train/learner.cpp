#include "train/learner.h"

#include "model/lora.h"

namespace gesso {

Learner::Learner(const Config& config, const Pipeline& pipeline, at::TensorOptions compute, bool recompute)
    : model_(pipeline.model()),
      denoiser_(pipeline.network(Role::denoiser)),
      loaded_(pipeline.load(denoiser_, compute, config.lora ? Training::no : Training::yes)) {
  for (const auto& block : denoiser_.blocks) block->recompute = recompute;
  if (config.lora) {
    trained_ = attach_lora(denoiser_, *config.lora, config.train.seed, compute.device());
  } else {
    for (const auto& weight : denoiser_.weights)
      trained_[denoiser_.spec.folder + "." + weight->stored[0].name] = weight->value;
  }
  for (const auto& [name, tensor] : trained_) parameters_.push_back(tensor);
  const at::NoGradGuard no_grad;
  stepper_ = config.optimizer.component->start(parameters_, config.optimizer.options);
}

Learner::~Learner() { detach_lora(denoiser_); }

Tensor Learner::accumulate(const Batch& batch, int64_t pictures_in_update) {
  const Tensor loss = predict(model_, batch).loss / pictures_in_update;
  loss.backward();
  return loss.detach();
}

Tensors Learner::gradients() const {
  Tensors found;
  for (const Tensor& parameter : parameters_) {
    // A weight that does not reach the output has no gradient.
    if (!parameter.grad().defined()) parameter.mutable_grad() = at::zeros_like(parameter);
    found.push_back(parameter.grad());
  }
  return found;
}

Tensor Learner::clip(double max_norm) {
  const Tensors all = gradients();
  Tensor norm = at::stack(at::_foreach_norm(all)).norm();
  if (max_norm > 0) at::_foreach_mul_(all, (max_norm / (norm + 1e-6)).clamp_max(1));
  return norm;
}

void Learner::step(double rate) {
  const at::NoGradGuard no_grad;
  stepper_->step(gradients(), rate);
  for (const Tensor& parameter : parameters_) parameter.mutable_grad().reset();
}

}  // namespace gesso
