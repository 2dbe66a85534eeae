#pragma once

#include "model/opened_model.h"
#include "trainables/dropout.h"
#include "trainables/rank.h"

namespace gesso {

/// Puts adapters for training on the `trained` networks, which are loaded: those of `init_from` as they are, and fresh
/// ones on the other targets. In a text encoder, the targets are all linear layers in its blocks.
void attach_adapters(const OpenedModel& opened, const std::vector<Network*>& trained, const AdapterSettings& settings,
                     const Dropout& dropout, int64_t seed, at::Device device);

void detach_adapters(const OpenedModel& opened);

/// Of the adapters that are attached. The commonest comes first.
std::vector<RankCount> ranks_of(const OpenedModel& opened);

/// Scales down each plain LoRA whose update has a larger Frobenius norm, both of its matrices alike.
void limit_norms(const OpenedModel& opened, double most);

}  // namespace gesso
