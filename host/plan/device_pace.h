#pragma once

#include "plan/plan.h"

namespace gesso {

/// What this machine has recorded of the model on the plan's device. Without that it has no runs, and the speeds are
/// the table's, or those of a product that is timed now.
PaceRecord find_pace(const Plan& plan, const OpenedModel& opened);

}  // namespace gesso
