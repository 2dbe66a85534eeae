#include "trainables/adapter.h"

namespace gesso {

LayerAdapter::Dropout AttachedAdapter::dropout() const {
  if (!drops()) return {};
  return [this](const Tensor& features) { return control_->dropout(features, layer_); };
}

// A layer's first axis may have several entries for each row, as the chunks of a long caption are.
Tensor AttachedAdapter::by_row(const Tensor& change) const {
  const Tensor& strengths = control_->row_strengths;
  Shape shape = change.sizes().vec();
  shape[0] = -1;
  shape.insert(shape.begin(), strengths.size(0));
  Shape spread(shape.size(), 1);
  spread[0] = -1;
  return (change.reshape(shape) * strengths.to(change.scalar_type()).view(spread)).flatten(0, 1);
}

Tensor AttachedAdapter::apply(ops::Linear base) const {
  if (!differs_by_row()) return own_->apply(std::move(base), strength(), dropout());
  const Tensor plain = ops::run(base);
  const std::optional<ops::Lora> update = own_->low_rank();
  if (!update) return plain + by_row(own_->apply(std::move(base), 1, dropout()) - plain);
  const Tensor low = by_row(at::linear(base.x, update->down.to(plain.scalar_type())));
  return plain.add(at::linear(drops() ? dropout()(low) : low, update->up.to(plain.scalar_type())), update->scale);
}

Tensor AttachedAdapter::added_to(const ops::Convolution& base) const {
  const Tensor change = own_->added_to(base, dropout());
  if (differs_by_row()) return by_row(change);
  return strength() == 1 ? change : change * strength();
}

std::optional<ops::Lora> AttachedAdapter::low_rank() const {
  std::optional<ops::Lora> update = drops() || differs_by_row() ? std::nullopt : own_->low_rank();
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
    for (const auto& layer : network->layers()) {
      if (const AttachedAdapter* adapter = adapter_on(*layer)) visit(*network, *layer, *adapter);
    }
  }
}

}  // namespace gesso
