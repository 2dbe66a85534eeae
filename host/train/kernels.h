#pragma once

#include <gesso/runtime/op_table.h>

#include "plan/plan.h"

namespace gesso {

/// Activates those of the strategy's kernels that work on the platform, which must be active, but for `avoided`.
inline ActiveKernels start_kernels(const Platform& platform, const Chosen<Strategy>& strategy,
                                   const std::vector<std::string>& avoided = {}) {
  std::vector<Kernel> kernels = strategy.component->kernels(platform, strategy.options);
  std::erase_if(kernels, [&](const Kernel& kernel) { return std::ranges::count(avoided, name_of(kernel)) > 0; });
  return ActiveKernels(trusted_kernels(std::move(kernels), at::device(platform.device).dtype(platform.type)));
}

inline ActiveKernels start_device(const Plan& plan, const std::vector<std::string>& avoided = {}) {
  plan.device.activate(plan.budgets.device);
  return start_kernels(plan.platform(), plan.strategy, avoided);
}

}  // namespace gesso
