#pragma once

#include "trainables/adapter.h"
#include "trainables/trainables.h"

namespace gesso {

/// Puts adapters on the networks that the config trains so, which are loaded: those of `init_from` as they are, and
/// fresh ones on the other targets.
void attach_adapters(const Config& config, const OpenedModel& opened, const AdapterControl& control, at::Device device);

/// With the frozen ones, and the rows of new tokens.
void detach_adapters(const OpenedModel& opened);

struct RankCount {
  int64_t rank = 0;
  double alpha = 0;
  int64_t layers = 0;
};

/// Of the adapters that are attached. The commonest comes first.
std::vector<RankCount> ranks_of(const OpenedModel& opened);

/// Scales down each adapter of low rank whose update has a larger Frobenius norm, both of its matrices alike.
void limit_norms(const OpenedModel& opened, double most);

}  // namespace gesso
