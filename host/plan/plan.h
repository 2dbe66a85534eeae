#pragma once

#include <gesso/runtime/traced_load.h>

#include "cache/encoder_cache.h"
#include "memory/execution.h"
#include "parallel/world.h"
#include "plan/pace_record.h"
#include "step/run_schedule.h"
#include "trainables/attach.h"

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

struct Peaks {
  Phase encoding, step, sampling, saving;
  int64_t optimizer_bytes = 0;  ///< what the optimizer needs on the device beyond what is there before it runs
  double flops = 0;             ///< of a step in the largest bucket
  bool frees_pool = false;      ///< whether the strategy's pool must make way for samples and validation
  Load optimizer;               ///< of its step
  Load sampler_step, decoding;  ///< for the largest sample
  int64_t sample_pixels = 0;    ///< of that one, with its inputs'
};

/// What does not depend on the memory settings.
struct Work {
  EncodedShapes shapes;  ///< in the bucket with the fullest micro-batch
  int64_t pixels = 0;    ///< of an image there, with its inputs'
  Load pass, forward;    ///< of that image: all of it without checkpointing, and one run of the denoiser
  Load image_encoding, text_encoding;
  double input_bytes = 0;      ///< of all blocks, for that image
  double selective_flops = 0;  ///< what selective blocks repeat of `forward`
  /// What the text, and not the pixels, makes up of the products, and of the tokens that attend. 0 if it is not traced.
  double text_share = 0, text_share_in_attention = 0;
  double block_values = 0, trained_bytes = 0, optimizer_bytes = 0;
  double packed_values = 0, packed_bytes = 0;  ///< of the block values, those that can stay as their file has them
  int64_t trained_tensors = 0;
  int64_t parameters = 0;        ///< the number of trained values
  std::vector<RankCount> ranks;  ///< of the adapter's layers, the commonest first
  int64_t encoder_bytes = 0;     ///< the weights of the networks that are not in training
};

/// What a run needs, from running it on meta tensors.
struct Forecast {
  Work work;
  Peaks peaks;
  Speeds speeds;           ///< by which the memory settings were ranked
  int64_t plain_peak = 0;  ///< of a step without any of them
  /// Those with quantised weights that would be faster, or would keep the model off the disk.
  std::optional<MemorySettings> quantized;
  PaceRecord pace;      ///< for the run's time. No choice depends on it
  std::string refusal;  ///< why it does not fit; empty if it does
};

/// All that a run will do. `gesso plan` prints it and `gesso train` executes it. The layers below get only its parts.
struct Plan {
  Config config;
  DataPlan data;
  RunSchedule schedule;
  Execution execution;
  Forecast forecast;

  int64_t images_per_rank() const { return (data.images_per_step() - 1) / execution.place.ranks + 1; }
  at::ScalarType export_type() const { return config.output.dtype ? type_named(*config.output.dtype) : execution.type; }
};

/// What a resumed run keeps from its checkpoint.
struct Inherited {
  std::optional<int64_t> global_batch;
  std::optional<std::string> quantize;  ///< in place of "auto"
};

/// Finds every conflict, and reads no weight. A plan that does not fit has a `refusal`. Its memory is that of the rank
/// that needs most.
Plan make_plan(Config config, const OpenedModel& opened, World& world, const Inherited& inherited = {});
/// For showing, or for one process.
Plan make_plan(Config config, const OpenedModel& opened);

/// What the cache must hold when the run has done `step` steps: all that it uses, or with `cache.fill = "on_demand"`,
/// enough to reach its next checkpoint.
Demand demand_after(const Plan& plan, int64_t step);

/// An `Error` if it does not fit.
void require_fit(const Plan& plan);

}  // namespace gesso
