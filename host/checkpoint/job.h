#pragma once

#include "checkpoint/state_file.h"
#include "plan/plan.h"

/// A run folder belongs to one job. Its checkpoints must never become the start, or the result, of another.
namespace gesso {

Job job_of(const Plan& plan);

/// A digest of some of the denoiser's stored bytes.
std::string model_digest(const OpenedModel& opened);

/// Why the plan is for another job than the one that was saved. Empty if it is the same. `data` is the plan's
/// `RunState::data`.
std::vector<std::string> signs_of_another_job(const RunState& saved, const std::string& data, const Plan& plan,
                                              const OpenedModel& opened);

}  // namespace gesso
