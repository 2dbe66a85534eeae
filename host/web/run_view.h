#pragma once

#include "files/paths.h"
#include "util/json.h"

/// What the page shows of a run. All of it is read from the run's folder, whoever started it.
namespace gesso::web {

bool is_run(const fs::path& folder);

/// Its status, checked: a run is "running" only while a process is, and "finished" only if its exports are whole.
Json run_status(const fs::path& folder);

/// That, with its "path", "step", "updates" and "model".
Json run_summary(const fs::path& folder);

/// That, with its "curves", "samples", "exports" and "log".
Json run_details(const fs::path& folder);

/// The cause of a run that ended without writing its status.
std::string cause_of_failure(const fs::path& folder);

}  // namespace gesso::web
