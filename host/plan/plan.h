#pragma once

#include "data/manifest.h"
#include "data/order.h"
#include "memory/device.h"
#include "model/pipeline.h"
#include "train/sampling.h"

namespace gesso {

/// Device memory in bytes, and work, from running the model on meta tensors.
struct Forecast {
  int64_t encoding = 0, update = 0, sampling = 0, saving = 0;  ///< the peak of each phase
  int64_t frozen = 0, trained = 0, optimizer = 0;              ///< what stays on the device between updates
  int64_t encoders = 0;                                        ///< the weights of the networks that are not in training
  int64_t parameters = 0;                                      ///< the number of trained values
  double flops = 0;                                            ///< of an update in the largest bucket

  int64_t most() const { return std::max({encoding, update, sampling, saving}); }
};

/// All that a run will do. `gesso plan` prints it and `gesso train` executes it.
struct Plan {
  Config config;
  Device device;
  at::ScalarType type = at::kFloat;
  Manifest manifest;
  Order order;
  int64_t global_batch = 1, updates = 0, warmup = 0;
  std::string timesteps;
  double guidance = 1;
  std::vector<SampleJob> samples;
  bool recompute = false;
  std::optional<int64_t> budget;  ///< unknown for an absent device, unless the config states it
  Forecast forecast;

  at::TensorOptions compute() const { return at::device(device.get()).dtype(type); }
  at::ScalarType encoder_type() const { return type_for_encoders(type); }
  at::TensorOptions encoder_compute() const { return compute().dtype(encoder_type()); }
  at::ScalarType export_type() const { return config.output.dtype ? type_named(*config.output.dtype) : type; }

  /// The learning rate of an update. Steps count from 1.
  double rate(int64_t step) const;
  double text_encoder_rate(int64_t step) const;

  /// Whether something that recurs is due after this step. Everything is due after the last.
  bool due(const Interval& every, int64_t step) const {
    return step == updates || step % every.updates(order.updates_per_epoch()) == 0;
  }

  int64_t held_out() const { return std::ranges::count(manifest.pictures, 0, &Picture::repeats); }

  /// The number of samples in each bucket, repeats included.
  std::map<Size, int64_t> buckets() const;
};

/// Finds every conflict, and reads no weight. A resumed run keeps the global batch that it was saved with.
Plan make_plan(Config config, const Pipeline& pipeline, std::optional<int64_t> saved_global_batch);

/// An `Error` if the forecast is above the budget.
void require_fit(const Plan& plan);

}  // namespace gesso
