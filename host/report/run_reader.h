#pragma once

#include <map>
#include <set>
#include <vector>

#include "files/paths.h"
#include "util/json.h"

/// What a run's folder says, whether the run is under way, has ended or was killed.
namespace gesso {

bool is_run(const fs::path& folder);

/// As status.json, but "failed" with a "message" if the process is gone without a word, or its exports are not whole.
Json run_status(const fs::path& folder);
std::string cause_of_failure(const fs::path& folder);

/// Steps and values.
using Series = std::vector<std::pair<double, double>>;
/// The finite values in metrics.jsonl under each of the names.
std::map<std::string, Series> read_metrics(const fs::path& folder, const std::vector<std::string>& names);
int64_t last_step(const fs::path& folder);

/// Relative to the run's folder, and whole: Gesso's unfinished files are hidden ones.
std::set<fs::path> files_under(const fs::path& folder, const fs::path& name);

/// A JSON or TOML file. Empty if it is missing or damaged.
Json read_or_empty(const fs::path& file);

}  // namespace gesso
