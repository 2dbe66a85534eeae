#pragma once

#include "config/config.h"
#include "model/opened_model.h"

/// A config's list of trainables, as it falls on a model's networks.
namespace gesso {

struct TrainedNetwork {
  Network* network = nullptr;
  const Trainable* trainable = nullptr;
};

/// In the list's order, which is that of a checkpoint's tensors.
std::vector<TrainedNetwork> trained_networks(const Config& config, const OpenedModel& opened);

/// The denoiser, and then each network in which something is trained.
std::vector<Network*> networks_in_training(const Config& config, const OpenedModel& opened);

/// Whether gradients pass through it, so that it runs in every micro-batch and is not cached.
inline bool is_trained(const TextEncoder& encoder, const Config& config) {
  return std::ranges::count(config.trainables, Role::text_encoder, &Trainable::role) > 0 && encoder.trainable();
}

bool is_frozen(const Network& network, const Config& config, const OpenedModel& opened);

/// As the config trains it: with its side network and its new words. A run that goes on gives the variants of the
/// weight files that it began with, by their folders.
OpenedModel open_model(const Config& config, const std::optional<OpenedModel::Variants>& kept = {});

/// With nothing of what the config trains.
OpenedModel open_for_sampling(const Config& config, const std::optional<SideChoice>& side);

}  // namespace gesso
