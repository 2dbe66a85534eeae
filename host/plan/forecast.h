#pragma once

#include "plan/plan.h"

/// Each of these runs a part of the plan on meta tensors, with its strategy's kernels. No network may be loaded.
namespace gesso {

/// With its inputs'.
int64_t pixels_of(const SampleJob& job);

Work trace_work(const Plan& plan, const OpenedModel& opened);

/// The others need the plan's `work`.
Phase trace_encoding(const Plan& plan, const OpenedModel& opened);

/// All phases but encoding.
Peaks trace_training(const Plan& plan, const OpenedModel& opened);

}  // namespace gesso
