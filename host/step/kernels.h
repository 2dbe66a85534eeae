#pragma once

#include <gesso/runtime/op_table.h>

#include "plan/plan.h"

namespace gesso {

/// Activates those of the strategy's kernels that work on the platform, which must be active, but for `avoided`.
ActiveKernels start_kernels(const Platform& platform, const Chosen<Strategy>& strategy,
                            const std::vector<std::string>& avoided = {});

ActiveKernels start_device(const Plan& plan, const std::vector<std::string>& avoided = {});

/// 8-bit products change the numbers, and on some cards gain nothing. The plan's kernels must be active.
void warn_of_slow_products(const Plan& plan);

}  // namespace gesso
