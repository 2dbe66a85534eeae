#pragma once

#include <vector>

#include "files/paths.h"
#include "util/json.h"

namespace gesso {

/// What `gesso compare --json` prints, from the runs' folders alone. An `Error` for a folder that is no run's.
///
/// "runs" has for each its "path", a "name" that tells it from the others, its "state", a failed one's "message", and
/// these, which are null where the folder does not say: "step", "updates", "loss", "holdout_loss",
/// "lowest_holdout_loss", "lowest_holdout_step", "seconds", "seconds_per_update" and "peak_bytes".
/// "settings" has, by its dotted key, each setting that differs, as a list with a value or null for each run.
Json compare_runs(const std::vector<fs::path>& folders);

std::string comparison_text(const Json& comparison);

}  // namespace gesso
