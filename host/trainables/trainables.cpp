#include "trainables/trainables.h"

#include <gesso/image_inputs.h>

#include "hub/repository.h"
#include "memory/device.h"
#include "trainables/embeddings.h"

namespace gesso {
namespace {

// A run in 16 bits rounds what a frozen part gives anyway, so half the download serves. A run without a record of its
// variants began with the plain files.
OpenedModel::Wish variants_for(const Config& config, const std::optional<OpenedModel::Variants>& kept) {
  // The device is asked only for a download, since a command that reads no weights needs no working GPU.
  const auto by_compute = [device = config.train.device, precision = config.train.precision] {
    const at::ScalarType type = Device(device).compute_type(precision);
    return type == at::kFloat ? "" : "." + name_of(type);
  };
  return [&config, kept, by_compute](const OpenedModel& opened, const Network& network) {
    VariantWish wish;
    if (kept && kept->contains(network.spec.folder)) wish.kept = kept->at(network.spec.folder);
    if (!kept && is_hub_id(config.model) && is_frozen(network, config, opened)) wish.to_download = by_compute;
    return wish;
  };
}

}  // namespace

std::vector<TrainedNetwork> trained_networks(const Config& config, const OpenedModel& opened) {
  std::vector<TrainedNetwork> all;
  for (const Trainable& trainable : config.trainables) {
    if (trainable.role != Role::text_encoder) {
      all.push_back({&opened.network(trainable.role), &trainable});
      continue;
    }
    for (const TextEncoder* encoder : opened.model().text_encoders()) {
      if (encoder->trainable()) all.push_back({&opened.network(*encoder), &trainable});
    }
  }
  return all;
}

std::vector<Network*> networks_in_training(const Config& config, const OpenedModel& opened) {
  std::vector all{&opened.network(Role::denoiser)};
  for (const TrainedNetwork& one : trained_networks(config, opened)) {
    if (std::ranges::count(all, one.network) == 0) all.push_back(one.network);
  }
  return all;
}

bool is_frozen(const Network& network, const Config& config, const OpenedModel& opened) {
  if (config.is_frozen(network.spec.role)) return true;
  const auto is_its = [&](const TextEncoder* encoder) {
    return encoder->trainable() && &opened.network(*encoder) == &network;
  };
  return network.spec.role == Role::text_encoder && std::ranges::none_of(opened.model().text_encoders(), is_its);
}

OpenedModel open_model(const Config& config, const std::optional<OpenedModel::Variants>& kept) {
  Options options = config.family.options;
  const auto has_inputs = [](const Dataset& dataset) { return !dataset.inputs.empty(); };
  if (!config.is_frozen(Role::denoiser) && std::ranges::any_of(config.data, has_inputs))
    options.set(may_grow_inputs, true);
  std::optional<SideChoice> side;
  if (config.trainable(Role::side_network) != nullptr) {
    side = {.kind = config.adapter.kind.name,
            .options = config.adapter.kind.options,
            .path = config.adapter.init_from,
            .seed = config.train.seed,
            .family = config.family.name};
  }
  OpenedModel opened(config.model, config.tokenizers, *config.family.component, options, variants_for(config, kept),
                     side);
  teach_words(config, opened);
  return opened;
}

OpenedModel open_for_sampling(const Config& config, const std::optional<SideChoice>& side) {
  return {config.model,          config.tokenizers,        *config.family.component,
          config.family.options, variants_for(config, {}), side};
}

}  // namespace gesso
