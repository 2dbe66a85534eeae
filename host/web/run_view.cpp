#include "web/run_view.h"

#include "files/child.h"
#include "util/system.h"
#include "web/jobs.h"
#include "web/run_files.h"

namespace gesso::web {
namespace {

constexpr size_t most_points = 600;
constexpr int64_t log_bytes = 16 << 10;

/// Long runs are averaged over equal stretches.
Json thinned(const Series& points) {
  Json curve = Json::array();
  const size_t stretch = (points.size() + most_points - 1) / most_points;
  for (size_t first = 0; first < points.size(); first += stretch) {
    const size_t end = std::min(first + stretch, points.size());
    double sum = 0;
    for (size_t i = first; i < end; ++i) sum += points[i].second;
    curve.push_back({points[end - 1].first, sum / static_cast<double>(end - first)});
  }
  return curve;
}

}  // namespace

Json run_summary(const fs::path& folder) {
  const Json plan = read_or_empty(folder / "plan.json");
  Json summary = run_status(folder);
  std::error_code absent;
  const auto changed = std::chrono::file_clock::to_sys(fs::last_write_time(folder / "status.json", absent));
  summary.update({{"path", folder.string()},
                  {"name", folder.filename().string()},
                  {"changed", absent ? 0 : std::chrono::system_clock::to_time_t(changed)},
                  {"step", last_step(folder)}});
  for (const char* key : {"updates", "updates_per_epoch", "model", "budget_bytes"})
    summary[key] = plan.value(key, Json());
  return summary;
}

Json run_details(const Roots& roots, const fs::path& folder) {
  Json details = run_summary(folder);
  // Before the files, so that one which has finished has its result among them.
  for (const char* kind : job_kinds) details["jobs"][kind] = RunJob(roots, folder, kind).status();
  const std::vector<std::string> names{"loss", "holdout_loss", "lr", "seconds", "peak_bytes", "reserved_bytes"};
  std::map<std::string, Series> metrics = read_metrics(folder, names);
  for (const std::string& name : names) details["curves"][name] = thinned(metrics[name]);
  const std::string log = tail_of(folder / "train.log", log_bytes);
  details.update(
      {{"prompts", read_or_empty(folder / "config.toml").value(Json::json_pointer("/sample/prompts"), Json::array())},
       {"samples", list_samples(roots, folder)},
       {"checkpoints", list_checkpoints(folder)},
       {"exports", list_exports(folder, metrics["holdout_loss"])},
       {"resized", list_resized(folder)},
       {"grids", list_grids(roots, folder)},
       {"log", without_secrets(log.empty() ? tail_of(folder / "console.log", log_bytes) : log)}});
  return details;
}

}  // namespace gesso::web
