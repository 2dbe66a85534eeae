#include "trainables/adapter.h"

namespace gesso {

Tensor AttachedAdapter::apply(ops::Linear base) const {
  if (strength() == 0) return ops::run(base);
  if (auto update = low_rank()) {
    base.loras = {std::move(*update)};
    return ops::run(base);
  }
  LayerAdapter::Dropout dropout;
  if (drops()) dropout = [this](const Tensor& features) { return control_->dropout(features, layer_); };
  return own_->apply(std::move(base), strength(), dropout);
}

std::optional<ops::Lora> AttachedAdapter::low_rank() const {
  std::optional<ops::Lora> update = drops() || strength() == 0 ? std::nullopt : own_->low_rank();
  if (update) update->scale *= strength();
  return update;
}

void AttachedAdapter::start_training(const AdapterControl& control, int64_t layer) {
  own_->start_training(site_);
  control_ = &control;
  layer_ = layer;
}

ops::Lora AttachedAdapter::update() const {
  if (auto found = own_->low_rank()) return *found;
  fail("The adapter ", kind_, " claims to be of low rank, but a layer has no `low_rank`. Tell its author.");
}

void for_each_adapter(const OpenedModel& opened,
                      const std::function<void(const Network&, const LinearSite&, const AttachedAdapter&)>& visit) {
  const at::NoGradGuard no_grad;
  for (const auto& network : opened.networks()) {
    for (const auto& layer : network->linears) {
      if (const AttachedAdapter* adapter = adapter_on(*layer)) visit(*network, *layer, *adapter);
    }
  }
}

}  // namespace gesso
