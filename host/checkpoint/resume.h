#pragma once

#include "checkpoint/checkpoint.h"
#include "plan/plan.h"

namespace gesso {

/// The state of a run of this plan, before its first step.
RunState initial_state(const Plan& plan);

/// An `Error` unless the run folder's checkpoint is of the job that the plan is for.
void require_same_job(const Checkpoint& checkpoint, const Plan& plan, const OpenedModel& opened);

/// What to say if the run has finished, and the plan would learn something else.
std::optional<std::string> changes_too_late(const Checkpoint& checkpoint, const Plan& plan);

/// Shows each setting that changed since the checkpoint, and refuses those that its tensors cannot follow.
void check_resume(const Checkpoint& checkpoint, const Plan& plan);

/// An `Error` on all ranks unless they have the same config and images.
void check_ranks_agree(const Plan& plan, World& world);

}  // namespace gesso
