#include "model/pipeline.h"

#include "model/layouts.h"
#include "util/signals.h"

namespace gesso {
namespace {

TensorMap stored_views(const WeightState& weight) {
  const Tensor whole = weight.value.detach();
  if (weight.stored.size() == 1) return {{weight.stored[0].name, whole}};
  TensorMap views;
  int64_t row = 0;
  for (const auto& [name, shape] : weight.stored) {
    views[name] = whole.narrow(0, row, shape[0]);
    row += shape[0];
  }
  return views;
}

}  // namespace

void Loaded::unload(Network* network) {
  for (const auto& weight : network->weights) weight->value.reset();
}

Pipeline::Pipeline(const Config& config)
    : source_(config.model, config.tokenizers),
      model_(config.family.component->open(source_, config.family.options, *this)),
      info_(model_->info()) {}

Scope Pipeline::add(NetworkSpec spec) {
  return Scope(networks_.emplace_back(std::make_shared<Network>(Network{.spec = std::move(spec)})));
}

Network& Pipeline::network(Role role) const {
  for (const auto& network : networks_) {
    if (network->spec.role == role) return *network;
  }
  fail("The family of ", info_.name, " must declare a denoiser, a picture encoder and a picture decoder.");
}

Network& Pipeline::network(const TextEncoder& encoder) const {
  for (const auto& network : networks_) {
    if (network->spec.role == Role::text_encoder && network->spec.folder == encoder.folder()) return *network;
  }
  fail("The family of ", info_.name, " declares no text encoder network in ", encoder.folder(), ".");
}

void Pipeline::check_files() const {
  for (const TextEncoder* encoder : model_->text_encoders()) encoder->tokenize("");
  for (const auto& network : networks_) open_weights(*network, source_.weights(network->spec));
}

Loaded Pipeline::load(Network& network, at::TensorOptions compute, std::optional<at::ScalarType> trained_type) const {
  const bool real = !compute.device().is_meta();
  const auto files = real ? open_weights(network, source_.weights(network.spec)) : std::map<std::string, FileTensor>();
  Loaded loaded(network);
  for (const auto& weight : network.weights) {
    stop_if_requested();
    weight->compute_type = compute.dtype().toScalarType();
    weight->value = at::empty(weight->shape, trained_type ? compute.dtype(*trained_type) : compute);
    if (real) {
      for (const auto& [name, view] : stored_views(*weight)) files.at(name).copy_to(view);
    }
    weight->value.requires_grad_(trained_type && !weight->is_buffer);
  }
  return loaded;
}

TensorMap stored_tensors(const Network& network) {
  TensorMap tensors;
  for (const auto& weight : network.weights) tensors.merge(stored_views(*weight));
  return tensors;
}

}  // namespace gesso
