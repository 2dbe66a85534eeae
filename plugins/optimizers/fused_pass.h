#pragma once

#include <gesso/parameter_groups.h>

#include "step_kernels.h"

namespace optimizers {

using Clipping = gesso::StepsAhead::Clipping;

inline int64_t blocks_of(const gesso::Tensor& value) { return (value.numel() + block_size - 1) / block_size; }

inline float narrow(double value) { return static_cast<float>(value); }

/// Runs a kernel over all the parameters, in one launch. Their state has what the kernel names.
void run_pass(const StepKernel& kernel, const std::vector<gesso::Parameter>& parameters, const Clipping& clipping = {});

/// From the options betas, eps and weight_decay, after that prefix.
AdamW adamw_rule(int64_t step, const gesso::Options& options, const std::string& prefix = "");

/// An optimizer that moves all EMAs in one pass.
class AveragingOptimizer : public gesso::Optimizer, public gesso::MovesAverages {
 public:
  gesso::Tensor averaged(const gesso::Parameter& parameter, const gesso::Options& options) const final;

  void move_averages(const std::vector<gesso::Parameter>& parameters, const gesso::Tensors& averages, double share,
                     const gesso::Options& options) const final;

  const void* extension(std::string_view wanted) const override {
    return wanted == MovesAverages::name ? static_cast<const MovesAverages*>(this) : nullptr;
  }

 protected:
  /// Where the `averaged` value lies, from the value at 0 to the state "fast" at 1.
  virtual double toward_fast(const gesso::Options& /*options*/) const { return 0; }
};

/// One whose step is made of passes, and so can be queued ahead.
class OptimizerOfPasses : public AveragingOptimizer, public gesso::StepsAhead {
 public:
  void step(const gesso::Update& update, const gesso::Options& options) const final { step_ahead(update, {}, options); }

  const void* extension(std::string_view wanted) const final {
    return wanted == StepsAhead::name ? static_cast<const StepsAhead*>(this) : AveragingOptimizer::extension(wanted);
  }
};

/// One that asks where each tensor is. Unless it is told, all are in the blocks of one network.
class PlacedOptimizer : public AveragingOptimizer, public gesso::ReadsPlaces {
 public:
  gesso::TensorMap initial_state(const gesso::Tensor& value, const gesso::Options& options) const final {
    return initial_state_at(value, {}, options);
  }

  void step(const gesso::Update& update, const gesso::Options& options) const final {
    step_at(update, std::vector<gesso::ParameterPlace>(update.parameters.size()), options);
  }

  const void* extension(std::string_view wanted) const final {
    return wanted == ReadsPlaces::name ? static_cast<const ReadsPlaces*>(this) : AveragingOptimizer::extension(wanted);
  }
};

}  // namespace optimizers
