#pragma once

#include <gesso/runtime/op_table.h>

#include "cache/encoder_cache.h"
#include "plan/plan.h"
#include "step/training_model.h"

namespace gesso::conformance {

/// A run up to its first step, by the code that `gesso train` uses.
class Rehearsal {
 public:
  /// `prepare` is called once the plan is made, and before any weight is read.
  explicit Rehearsal(const Config& config, const std::function<void(const OpenedModel&)>& prepare = {});

  const OpenedModel& opened() const { return opened_; }
  const Plan& plan() const { return plan_; }

  /// Adds the same noise to what is trained in every rehearsal. A fresh adapter changes nothing, and half of its
  /// gradients are zero.
  Rehearsal& disturb();

  /// The first step's.
  TensorMap gradients();
  /// For the first micro-batch.
  Tensor prediction();
  /// Two steps of a sampler, decoded.
  Tensor image(const std::string& sampler) const;
  /// Returns their paths.
  std::vector<fs::path> write_exports() const;

 private:
  std::vector<Batch> batches() const;

  OpenedModel opened_;
  Plan plan_;
  ActiveKernels kernels_;
  EncoderCache encoded_;
  BatchBuilder builder_;
  World alone_{Place()};
  std::optional<TrainingModel> training_;
};

}  // namespace gesso::conformance
