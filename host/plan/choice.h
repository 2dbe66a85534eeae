#pragma once

#include "plan/plan.h"

namespace gesso {

/// Fills in the plan's budgets, strategy, memory settings and forecast; and its refusal, if nothing fits.
void choose_memory(Plan& plan, const OpenedModel& opened, const World& world,
                   const std::optional<std::string>& inherited_quantize);

/// Tells the run's summary why "auto" has passed over each faster strategy.
void note_faster_strategies(const Plan& plan);

/// After the device has run out of memory: an execution that needs clearly less, and that gives the same numbers
/// but for rounding, with its forecast. Nothing if there is none.
std::optional<std::pair<Execution, Forecast>> leaner_execution(const Plan& plan, const OpenedModel& opened);

}  // namespace gesso
