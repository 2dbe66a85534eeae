#pragma once

#include "plan/plan.h"

namespace gesso {

/// Fills in the plan's budgets, strategy, levers and forecast; and its refusal, if nothing fits.
void choose_memory(Plan& plan, const Pipeline& pipeline, const std::optional<std::string>& inherited_quantize);

/// After the device has run out of memory: chooses levers that need clearly less, and that give the same numbers but
/// for rounding. Returns whether there are any.
bool tighten(Plan& plan, const Pipeline& pipeline);

/// The config's strategies that can run there, the best first. An `Error` if there are none.
std::vector<Chosen<Strategy>> usable_strategies(const Config& config, const Platform& platform);

}  // namespace gesso
