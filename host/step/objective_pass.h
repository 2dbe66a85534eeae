#pragma once

#include <gesso/objective.h>

#include "parallel/sharder.h"
#include "step/batch.h"
#include "trainables/adapter.h"

namespace gesso {

inline ObjectiveTraits objective_traits(const Config& config) {
  return config.objective.kind.component->traits(config.objective.kind.options);
}

/// The most forwards without gradients in a micro-batch.
inline int64_t evaluations_of(const Config& config) { return objective_traits(config).evaluations; }

struct Loss {
  Tensor sum;  ///< over the images, each with its weight
  Tensor prediction;
  Tensors metrics;  ///< the sums of what the objective reports, in its traits' order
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
  Conditioning conditioning_with(const std::string& prompt) const override;
  Tensor evaluate(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning, double strength) override;
  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& conditioning,
                 const std::vector<double>& strengths) override;
  void report(const std::string& metric, const Tensor& values) override;

 private:
  void require(bool holds, const char* otherwise) const;
  Tensor forward(int64_t number, const Tensor& noisy, const Tensor& time, const Conditioning& conditioning);

  const Chosen<Objective>& objective_;
  ObjectiveTraits traits_;
  const Batch& batch_;
  const Model& model_;
  AdapterControl& adapters_;
  Sharder* sharder_;
  TensorMap fields_, reported_;
  Conditioning conditioning_;
  Tensor weights_, prediction_;
  int64_t evaluated_ = 0;
};

}  // namespace gesso
