#pragma once

#include "checkpoint/run_folder.h"
#include "plan/plan.h"
#include "step/optimizer_state.h"

namespace gesso {

/// The exports of a step, from the run folder: each of its forms, and the same again for an EMA.
std::vector<fs::path> export_names(const Config& config, int64_t step);

/// An `Error` if the file system would refuse the name of an export or a sample.
void require_possible_names(const Config& config, int64_t last_step);

bool has_exports(const Config& config, int64_t step);

/// From the run folder.
fs::path sample_name(const Config& config, int64_t step, size_t prompt);
bool has_samples(const Config& config, int64_t step);

/// Writes the model's present weights, under the names for `which`.
void write_exports(const Plan& plan, const OpenedModel& opened, int64_t step, Weights which, RunFolder& folder);

}  // namespace gesso
