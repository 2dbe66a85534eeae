#include <gesso/autograd.h>
#include <gesso/error.h>
#include <gesso/runtime/network.h>

namespace gesso {
namespace {

Stored on_device(const WeightState& weight) {
  if (weight.residence != nullptr) return weight.residence->fetch(weight);
  if (!weight.value.defined()) {
    fail("The weight ", weight.stored.front().name, " was used while its network is not loaded. ",
         "The family has given that network the wrong role.");
  }
  return {weight.value, weight.scales};
}

}  // namespace

Tensor Weight::get() const {
  if (!state_) return {};
  const auto fetch = [&] {
    const at::ScalarType type = state_->compute_type;
    const Tensor values = state_->format == Format::packed ? state_->packing->widen(on_device(*state_), type)
                                                           : widened(on_device(*state_), state_->format, type);
    return state_->offset.defined() ? (values + state_->offset).to(type) : values;
  };
  if (state_->residence == nullptr) return fetch();
  return with_backward({state_->leaf}, [&] {
    return Forward{.outputs = {fetch().detach()}, .backward = [](const Backward& pass) { return pass.gradients; }};
  })[0];
}

std::pair<Tensor, Tensor> Weight::eight_bit() const {
  if (!is_eight_bit()) return {};
  const Stored stored = on_device(*state_);
  return {stored.values, stored.scales};
}

const Shape& Weight::shape() const { return state_->shape; }

at::ScalarType Weight::type() const { return state_->compute_type; }

bool Weight::trainable() const { return state_ && state_->leaf.defined(); }

bool Weight::is_eight_bit() const { return gesso::is_eight_bit(state_->format); }

Tensor Weight::rotation(at::Device device) const {
  return rotation_in(state_->format, state_->shape.back(), at::device(device).dtype(state_->compute_type));
}

const LoraCopies* Weight::lora_copies() const { return state_->lora_copies ? &*state_->lora_copies : nullptr; }

}  // namespace gesso
