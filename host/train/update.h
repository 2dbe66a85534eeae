#pragma once

#include "data/encoded.h"
#include "train/learner.h"

namespace gesso {

/// Runs and applies the update of `step`, and returns its line of metrics.jsonl. One that is not finite is skipped,
/// and a streak of those is an `Error`. `about_to_step` is called before anything but gradients changes.
Json run_update(const Plan& plan, const Model& model, const Encoded& encoded, Learner& learner, int64_t step,
                Counters& counters, const std::function<void()>& about_to_step);

}  // namespace gesso
