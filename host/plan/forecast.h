#pragma once

#include "plan/plan.h"

namespace gesso {

/// Runs each phase of the plan on meta tensors, with its strategy's kernels. The networks must not be loaded.
Forecast forecast(const Plan& plan, const Pipeline& pipeline);

}  // namespace gesso
