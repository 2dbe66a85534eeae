#pragma once

#include "memory/device.h"
#include "memory/memory_settings.h"
#include "parallel/sharding.h"

namespace gesso {

/// Where and how a run computes. But for the type and for quantising, none of it changes what is learned.
struct Execution {
  Device device;
  Place place;
  at::ScalarType type = at::kFloat;
  fs::path cache_folder;
  bool deterministic = false;
  Chosen<Strategy> strategy;
  StrategyTraits traits;
  Sharding sharding;
  Budgets budgets;  ///< the device's is unknown if it is absent, unless the config states it
  MemorySettings memory;
  bool swap_encoders = false, save_in_background = false;
  int64_t encode_tile = 0, decode_tile = 0;  ///< in pixels; 0 for none

  bool on_gpu() const { return device.get().is_cuda(); }
  bool sharded() const { return sharding.ranks > 1; }
  Platform platform() const { return device.platform(type, cache_folder); }
  at::TensorOptions compute() const { return at::device(device.get()).dtype(type); }
  at::ScalarType encoder_type() const { return type_for_encoders(type); }
  /// Swapping an encoder in once for several captions saves time. A CPU's entries must not depend on their neighbours.
  int64_t captions_at_a_time() const { return swap_encoders && on_gpu() ? 8 : 1; }
};

}  // namespace gesso
