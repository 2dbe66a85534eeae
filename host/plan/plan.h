#pragma once

#include "data/manifest.h"
#include "data/order.h"
#include "memory/device.h"
#include "memory/memory_settings.h"
#include "model/opened_model.h"
#include "parallel/sharding.h"
#include "parallel/world.h"
#include "step/sampling.h"
#include "trainables/rank.h"

namespace gesso {

/// Memory at a phase's peak, in bytes.
struct Split {
  int64_t weights = 0, adapters = 0, gradients = 0, optimizer = 0;
  int64_t activations = 0;  ///< and all else that is there only in passing
  int64_t overhead = 0;     ///< what the allocators of VRAM and of pinned memory hold beyond all that

  int64_t tensors() const { return weights + adapters + gradients + optimizer + activations; }
  int64_t total() const { return tensors() + overhead; }
};

struct Phase {
  Split device, host;
};

/// What a run needs, from running it on meta tensors.
struct Forecast {
  Phase encoding, update, sampling, saving;
  int64_t step_bytes = 0;  ///< what the optimizer's step needs on the device beyond what is there before it
  double flops = 0;        ///< of an update in the largest bucket
};

/// What does not depend on the levers.
struct Work {
  Size bucket;                                                   ///< the one with the fullest pass
  Shape latents;                                                 ///< of an image there
  std::map<std::string, std::pair<Shape, at::ScalarType>> text;  ///< what a caption becomes
  double flops = 0, forward_flops = 0, input_bytes = 0;          ///< for one image; the last is of all blocks' inputs
  double block_values = 0, trained_bytes = 0, optimizer_bytes = 0;
  double packed_values = 0, packed_bytes = 0;  ///< of the block values, those that can stay as their file has them
  int64_t parameters = 0;                      ///< the number of trained values
  std::vector<RankCount> ranks;                ///< of the adapter's layers, the commonest first
  int64_t encoder_bytes = 0;                   ///< the weights of the networks that are not in training
};

/// What a device gets done in a second.
struct Speeds {
  double flops = 0;
  double memory_bytes = 0, bus_bytes = 0, disk_bytes = 0;
  double blocks = 0;  ///< whose kernels the host can launch
};

/// All that a run will do. `gesso plan` prints it and `gesso train` executes it.
struct Plan {
  Config config;
  std::shared_ptr<World> world;
  Device device;
  at::ScalarType type = at::kFloat;
  Manifest manifest;
  Order order;
  int64_t global_batch = 1, steps = 0, warmup = 0;
  bool caches_text = true;  ///< not if every text encoder is trained
  std::string timesteps;
  double guidance = 1;
  std::vector<SampleJob> samples;
  Sharding sharding;
  Chosen<Strategy> strategy;
  StrategyTraits traits;
  Budgets budgets;  ///< the device's is unknown if it is absent, unless the config states it
  MemorySettings memory;
  bool swap_encoders = false, save_in_background = false;
  int64_t encode_tile = 0, decode_tile = 0;  ///< in pixels; 0 for none
  Work work;
  Speeds speeds;  ///< by which the levers were ranked
  Forecast forecast;
  int64_t plain_peak = 0;  ///< of an update without any lever
  std::string refusal;     ///< why it does not fit; empty if it does

  Platform platform() const { return device.platform(type, config.cache_dir); }
  bool sharded() const { return sharding.ranks > 1; }
  /// At the most: an update ends with its epoch.
  int64_t images_per_step() const { return std::min(global_batch, order.samples()); }
  int64_t images_per_rank() const { return (images_per_step() - 1) / world->place().ranks + 1; }
  /// Streaming an encoder once for several captions saves time. A CPU's entries must not depend on their neighbours.
  int64_t captions_at_a_time() const { return swap_encoders && device.get().is_cuda() ? 8 : 1; }
  at::TensorOptions compute() const { return at::device(device.get()).dtype(type); }
  at::ScalarType encoder_type() const { return type_for_encoders(type); }
  at::ScalarType export_type() const { return config.output.dtype ? type_named(*config.output.dtype) : type; }

  /// The learning rate of an update. Steps count from 1.
  double rate(int64_t step) const;
  double text_encoder_rate(int64_t step) const;

  /// Whether something that recurs is due after this step. Everything is due after the last.
  bool due(const Interval& every, int64_t step) const {
    return step == steps || step == every.next(step - 1, order.steps_per_epoch());
  }

  int64_t validation_images() const { return std::ranges::count(manifest.images, 0, &Image::repeats); }

  /// The number of samples in each bucket, repeats included.
  std::map<Size, int64_t> buckets() const;
};

/// What a resumed run keeps from its checkpoint.
struct Inherited {
  std::optional<int64_t> global_batch;
  std::optional<std::string> quantize;  ///< in place of "auto"
};

/// Finds every conflict, and reads no weight. A plan that does not fit has a `refusal`. Its memory is that of the rank
/// that needs most. Without a world, it is only for showing, or for one process.
Plan make_plan(Config config, const OpenedModel& opened, const Inherited& inherited = {},
               std::shared_ptr<World> world = nullptr);

/// An `Error` if it does not fit.
void require_fit(const Plan& plan);

}  // namespace gesso
