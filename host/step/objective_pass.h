#pragma once

#include <gesso/objective.h>

#include "parallel/sharder.h"
#include "step/batch.h"
#include "trainables/adapter.h"

namespace gesso {

/// The most forwards without gradients in a micro-batch.
inline int64_t evaluations_of(const Config& config) {
  return config.objective.kind.component->traits(config.objective.kind.options).evaluations;
}

struct Loss {
  Tensor sum;  ///< over the images, each with its weight
  Tensor prediction;
};

/// Gives an objective one micro-batch and the model, and holds it to what its traits declare.
class HostPass final : public ObjectivePass {
 public:
  /// `sharder` is null without FSDP.
  HostPass(const Chosen<Objective>& objective, const Batch& batch, const Model& model, AdapterControl& adapters,
           Sharder* sharder);

  Loss loss(const Options& options);

  const TensorMap& batch() const override { return fields_; }
  const Conditioning& conditioning() const override { return conditioning_; }
  Tensor evaluate(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning, double strength) override;
  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning) override;

 private:
  void require(bool holds, const char* otherwise) const;
  Tensor forward(int64_t number, const Tensor& noisy, const Tensor& time, const Conditioning& conditioning);

  const Chosen<Objective>& objective_;
  ObjectiveTraits traits_;
  const Model& model_;
  AdapterControl& adapters_;
  Sharder* sharder_;
  TensorMap fields_;
  Conditioning conditioning_;
  Tensor weights_, prediction_;
  int64_t evaluated_ = 0;
};

}  // namespace gesso
