#include "model/pipeline.h"

#include "model/layouts.h"

namespace gesso {

Pipeline::Pipeline(const Config& config)
    : source_(config.model, config.tokenizers),
      model_(config.family.component->open(source_, config.family.options, *this)),
      info_(model_->info()) {}

Scope Pipeline::add(NetworkSpec spec) {
  networks_.push_back(std::make_shared<Network>(Network{.spec = std::move(spec)}));
  return Scope(std::make_shared<const ScopeState>(ScopeState{.network = networks_.back()}));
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

}  // namespace gesso
