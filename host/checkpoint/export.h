#pragma once

#include "checkpoint/run_folder.h"
#include "plan/plan.h"

namespace gesso {

/// The exports of a step, from the run folder: an adapter in kohya's form, and a LoRA in diffusers' too; or a
/// diffusers folder, and a single file if that was asked for.
std::vector<fs::path> export_names(const Config& config, int64_t step);

bool has_exports(const Config& config, int64_t step);

/// Writes them from the loaded denoiser.
void write_exports(const Plan& plan, const Pipeline& pipeline, int64_t step, RunFolder& folder);

}  // namespace gesso
