#include "trainables/trainables.h"

#include "hub/repository.h"
#include "memory/device.h"

namespace gesso {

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

bool is_frozen(const Network& network, const Config& config, const OpenedModel& opened) {
  return config.is_frozen(network.spec.role) ||
         std::ranges::count(trained_networks(config, opened), &network, &TrainedNetwork::network) == 0;
}

// A run in 16 bits rounds what a frozen part gives anyway, so half the download serves. A run without a record of its
// variants began with the plain files.
OpenedModel open_model(const Config& config, const std::optional<OpenedModel::Variants>& kept) {
  // The device is asked only for a download, since a command that reads no weights needs no working GPU.
  const auto by_compute = [device = config.train.device, precision = config.train.precision] {
    const at::ScalarType type = Device(device).compute_type(precision);
    return type == at::kFloat ? "" : "." + name_of(type);
  };
  const auto wish_for = [&](const OpenedModel& opened, const Network& network) {
    VariantWish wish;
    if (kept && kept->contains(network.spec.folder)) wish.kept = kept->at(network.spec.folder);
    if (!kept && is_hub_id(config.model) && is_frozen(network, config, opened)) wish.to_download = by_compute;
    return wish;
  };
  return {config.model, config.tokenizers, *config.family.component, config.family.options, wish_for};
}

}  // namespace gesso
