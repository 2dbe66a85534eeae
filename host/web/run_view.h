#pragma once

#include "web/roots.h"

/// What the page shows of a run. All of it is read from the run's folder, whoever started it.
namespace gesso::web {

/// Its status, with its "path", "step", "updates" and "model".
Json run_summary(const fs::path& folder);

/// That, with its "curves", "samples", "checkpoints", "exports", "resized", "grids", "jobs" and "log".
Json run_details(const Roots& roots, const fs::path& folder);

}  // namespace gesso::web
