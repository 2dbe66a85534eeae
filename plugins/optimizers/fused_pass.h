#pragma once

#include <gesso/optimizer.h>

#include "step_kernels.h"

namespace optimizers {

/// Runs a kernel over all the parameters. Their state is "mean" and "square", each with a ".scale" if it has 8 bits.
void run_pass(const StepKernel& kernel, const std::vector<gesso::Parameter>& parameters);

/// Calls `change` on the parameter's value in fp32. A bf16 parameter then gets the result, rounded without bias.
void change_in_fp32(const gesso::Parameter& parameter, const std::function<void(const gesso::Tensor&)>& change);

}  // namespace optimizers
