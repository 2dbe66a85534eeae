#pragma once

#include <gesso/optimizer.h>

#include "step_kernels.h"

namespace optimizers {

using Clipping = gesso::StepsAhead::Clipping;

inline int64_t blocks_of(const gesso::Tensor& value) { return (value.numel() + block_size - 1) / block_size; }

inline float narrow(double value) { return static_cast<float>(value); }

/// Runs a kernel over all the parameters, in one launch. Their state has what the kernel names.
void run_pass(const StepKernel& kernel, const std::vector<gesso::Parameter>& parameters, const Clipping& clipping = {});

/// An optimizer whose step is made of such passes, and so can be queued ahead.
class OptimizerOfPasses : public gesso::Optimizer, public gesso::StepsAhead, public gesso::MovesAverages {
 public:
  void step(const gesso::Update& update, const gesso::Options& options) const final { step_ahead(update, {}, options); }

  void move_averages(const std::vector<gesso::Parameter>& parameters, const gesso::Tensors& averages, double share,
                     const gesso::Options& options) const final;

  const void* extension(std::string_view wanted) const final {
    if (wanted == MovesAverages::name) return static_cast<const MovesAverages*>(this);
    return wanted == StepsAhead::name ? static_cast<const StepsAhead*>(this) : nullptr;
  }

 protected:
  /// Where the `averaged` value lies, from the value at 0 to the state "fast" at 1.
  virtual double toward_fast(const gesso::Options& /*options*/) const { return 0; }
};

}  // namespace optimizers
