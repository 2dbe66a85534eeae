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

/// Whether gradients pass through it, so that it runs in every micro-batch and is not cached.
inline bool is_trained(const TextEncoder& encoder, const Config& config) {
  return config.trainable(Role::text_encoder) != nullptr && encoder.trainable();
}

bool is_frozen(const Network& network, const Config& config, const OpenedModel& opened);

/// A run that goes on gives the variants of the weight files that it began with, by their folders.
OpenedModel open_model(const Config& config, const std::optional<OpenedModel::Variants>& kept = {});

}  // namespace gesso
