#include "model/opened_model.h"

#include "model/layouts.h"

namespace gesso {

OpenedModel::OpenedModel(const std::string& location, const fs::path& tokenizers, const Family& family,
                         const Options& options, const Wish& wish, const std::optional<SideChoice>& side)
    : family_(family),
      source_(location, tokenizers),
      side_(side ? std::optional(request_for(*side, family, source_)) : std::nullopt),
      side_seed_(side ? side->seed : 0),
      model_(side_ ? side_networks_of(family)->open_with(*side_, source_, options, *this)
                   : family.open(source_, options, *this)),
      info_(model_->info()) {
  if (const void* paths = model_->extension(adapter_paths))
    network(Role::denoiser).adapter_paths = *static_cast<const AdapterPaths*>(paths);
  for (const auto& network : networks_) source_.wish(network->spec.folder, wish(*this, *network));
  for (const auto& network : networks_) {
    if (network.get() != side_network() && source_.is_local(network->spec.folder)) note_quantised(*network);
  }
}

void OpenedModel::note_quantised(const Network& network) {
  FileTensors files;
  try {
    files = tensors(network);
  } catch (const Error&) {
    return;  // a plan needs no weights, and `check_files` reports this to the commands that do
  }
  std::map<std::string, int64_t> values;
  for (const auto& [name, tensor] : files) {
    if (!tensor.quantised.empty()) values[tensor.quantised] += c10::multiply_integers(tensor.shape);
  }
  if (values.empty()) return;
  std::vector<std::string>& formats = quantised_[network.spec.folder] = {};
  for (const auto& [format, count] : values) formats.push_back(format);
  std::ranges::stable_sort(formats, std::greater(), [&](const std::string& format) { return values.at(format); });

  for (const auto& weight : network.weights) {
    const auto packing = files.at(weight->stored[0].name).packing;
    const auto alike = [&](const WeightState::InFiles& part) { return files.at(part.name).packing == packing; };
    if (weight->is_block_matrix && std::ranges::all_of(weight->stored, alike)) weight->packing = packing;
  }
}

Scope OpenedModel::add(NetworkSpec spec) {
  networks_.push_back(std::make_shared<Network>(Network{.spec = std::move(spec)}));
  return Scope(std::make_shared<const ScopeState>(ScopeState{.network = networks_.back()}));
}

Network& OpenedModel::network(Role role) const {
  for (const auto& network : networks_) {
    if (network->spec.role == role) return *network;
  }
  fail("The family of ", info_.name, " must declare a denoiser, a VAE encoder and a VAE decoder.");
}

std::vector<Network*> OpenedModel::networks_of(const TextEncoder& encoder) const {
  const auto in = [&](const std::string& folder) {
    for (const auto& network : networks_) {
      if (network->spec.role == Role::text_encoder && network->spec.folder == folder) return network.get();
    }
    fail("The family of ", info_.name, " declares no text encoder network in ", folder, ".");
  };
  std::vector<Network*> all{in(encoder.folder())};
  if (const void* second = encoder.extension(second_network)) all.push_back(in(static_cast<const char*>(second)));
  return all;
}

FileTensors OpenedModel::tensors(const Network& network) const {
  const auto stored = [&](const Network& one) { return open_weights(one, source_.weights(one.spec)); };
  if (!side_ || side_->stored || &network != side_network()) return stored(network);
  return starting_tensors(network, stored(this->network(Role::denoiser)), *side_networks_of(family_), side_->kind,
                          side_seed_);
}

void OpenedModel::check_files() const {
  for (const TextEncoder* encoder : model_->text_encoders()) encoder->tokenize("");
  for (const auto& network : networks_) tensors(*network);
}

}  // namespace gesso
