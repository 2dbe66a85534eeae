#include "train/learner.h"

#include "adapters/attach.h"

namespace gesso {
namespace {

Tensors gradients_of(const Tensors& parameters) {
  Tensors found;
  for (const Tensor& parameter : parameters) {
    // A weight that does not reach the output has no gradient.
    if (!parameter.grad().defined()) parameter.mutable_grad() = at::zeros_like(parameter);
    found.push_back(parameter.grad());
  }
  return found;
}

}  // namespace

Learner::Learner(const Config& config, const Pipeline& pipeline, at::TensorOptions compute, bool recompute)
    : pipeline_(pipeline) {
  std::vector<Network*> networks{&pipeline.network(Role::denoiser)};
  for (const TextEncoder* encoder : pipeline.model().text_encoders()) {
    if (is_trained(*encoder, config)) networks.push_back(&pipeline.network(*encoder));
  }
  if (config.train_text_encoders && networks.size() == 1) {
    fail("adapter.text_encoders is true, but ", pipeline.info().name,
         " has no text encoder that can be trained. Remove it.");
  }
  for (Network* network : networks) {
    loaded_.push_back(pipeline.load(*network, compute, config.adapter ? Training::no : Training::yes));
    for (const auto& block : network->blocks) block->recompute = recompute;
  }
  if (config.adapter) attach_adapters(pipeline, networks, *config.adapter, config.train.seed, compute.device());
  for (const Network* network : networks) add_group(*network, config);
}

Learner::~Learner() { detach_adapters(pipeline_); }

void Learner::add_group(const Network& network, const Config& config) {
  TensorMap tensors;
  for (const auto& weight : network.weights) {
    if (weight->value.requires_grad()) tensors[weight->stored[0].name] = weight->value;
  }
  for (const auto& layer : network.linears) {
    if (!layer->adapter) continue;
    for (const auto& [name, tensor] : layer->adapter->tensors())
      tensors[concat(layer->parts[0].name, ".", name)] = tensor.requires_grad_();
  }
  Group& group = groups_.emplace_back(Group{.network = &network});
  for (const auto& [name, tensor] : tensors)
    trained_[concat(network.spec.folder, ".", name)] = group.parameters.emplace_back(tensor);
  const at::NoGradGuard no_grad;
  group.stepper = config.optimizer.component->start(group.parameters, config.optimizer.options);
}

TensorMap Learner::optimizer_state() const {
  TensorMap state;
  for (const Group& group : groups_) {
    for (const auto& [name, tensor] : group.stepper->state())
      state[concat(group.network->spec.folder, ".", name)] = tensor;
  }
  return state;
}

Tensor Learner::accumulate(const Batch& batch, int64_t pictures_in_update) {
  const Tensor loss = predict(pipeline_.model(), batch).loss / pictures_in_update;
  loss.backward();
  return loss.detach();
}

Tensor Learner::clip(double max_norm) {
  Tensors all;
  for (const Group& group : groups_) std::ranges::copy(gradients_of(group.parameters), std::back_inserter(all));
  Tensor norm = at::stack(at::_foreach_norm(all)).norm();
  if (max_norm > 0) at::_foreach_mul_(all, (max_norm / (norm + 1e-6)).clamp_max(1));
  return norm;
}

void Learner::step(double denoiser_rate, double text_encoder_rate) {
  const at::NoGradGuard no_grad;
  for (const Group& group : groups_) {
    group.stepper->step(gradients_of(group.parameters),
                        group.network->spec.role == Role::denoiser ? denoiser_rate : text_encoder_rate);
    for (const Tensor& parameter : group.parameters) parameter.mutable_grad().reset();
  }
}

}  // namespace gesso
