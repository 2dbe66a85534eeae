#pragma once

#include "plan/plan.h"

namespace gesso {

/// Fills in the plan's budgets, strategy, levers and forecast; and its refusal, if nothing fits.
void choose_memory(Plan& plan, const OpenedModel& opened, const std::optional<std::string>& inherited_quantize);

/// Tells the run's summary why "auto" has passed over each faster strategy.
void note_faster_strategies(const Plan& plan);

/// After the device has run out of memory: chooses levers that need clearly less, and that give the same numbers but
/// for rounding. Returns whether there are any.
bool tighten(Plan& plan, const OpenedModel& opened);

}  // namespace gesso
