#include "train/learner.h"

#include <c10/util/ScopeExit.h>

#include "adapters/attach.h"
#include "memory/device.h"

namespace gesso {
namespace {

void add_trained(const Network& network, std::vector<Trained>& all) {
  const auto add = [&](const std::string& name, const Tensor& value) {
    all.push_back({.name = concat(network.spec.folder, ".", name), .value = value, .in_text_encoder = network.spec.role != Role::denoiser});
  };
  for (const auto& weight : network.weights) {
    if (weight->value.requires_grad()) add(weight->stored[0].name, weight->value);
  }
  for (const auto& layer : network.linears) {
    if (!layer->adapter) continue;
    for (const auto& [name, tensor] : layer->adapter->tensors()) add(concat(layer->parts[0].name, ".", name), tensor.requires_grad_());
  }
}

}  // namespace

Learner::Learner(const Config& config, const Pipeline& pipeline, at::TensorOptions compute, bool recompute)
    : config_(config), pipeline_(pipeline), dropout_{.share = config.adapter ? config.adapter->dropout : 0} {
  std::vector<Network*> networks{&pipeline.network(Role::denoiser)};
  for (const TextEncoder* encoder : pipeline.model().text_encoders()) {
    if (is_trained(*encoder, config)) networks.push_back(&pipeline.network(*encoder));
  }
  if (config.train_text_encoders && networks.size() == 1) {
    fail("adapter.text_encoders is true, but ", pipeline.info().name, " has no text encoder that can be trained. Remove it.");
  }
  for (Network* network : networks) {
    loaded_.push_back(pipeline.load(*network, compute, config.adapter ? std::nullopt : std::optional(type_named(config.train.weights))));
    for (const auto& block : network->blocks) block->recompute = recompute;
  }
  if (config.adapter) attach_adapters(pipeline, networks, *config.adapter, dropout_, config.train.seed, compute.device());
  std::vector<Trained> trained;
  for (const Network* network : networks) add_trained(*network, trained);
  updater_.emplace(config, std::move(trained));
}

Learner::~Learner() { detach_adapters(pipeline_); }

Tensor Learner::accumulate(const Batch& batch, double factor) {
  if (dropout_.share > 0) dropout_.seeds = batch.seeds;
  const auto end_dropout = c10::make_scope_exit([&] { dropout_.seeds.reset(); });
  const Tensor loss = predict(pipeline_.model(), batch, config_.objective.loss).loss;
  (loss * factor).backward();
  return loss.detach();
}

}  // namespace gesso
