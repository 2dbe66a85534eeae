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
class OptimizerOfPasses : public gesso::Optimizer, public gesso::StepsAhead {
 public:
  void step(const gesso::Update& update, const gesso::Options& options) const final { step_ahead(update, {}, options); }

  const void* extension(std::string_view wanted) const final {
    return wanted == StepsAhead::name ? static_cast<const StepsAhead*>(this) : nullptr;
  }
};

}  // namespace optimizers
