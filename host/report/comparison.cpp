#include "report/comparison.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "config/check.h"
#include "config/dotted.h"
#include "config/schema.h"
#include "report/run_reader.h"
#include "util/text.h"

namespace gesso {
namespace {

struct Settings {
  Json values;           ///< by dotted keys
  bool is_whole = true;  ///< a run that has not begun has only those that its user wrote
};

Json newest_saved_settings(const fs::path& folder) {
  std::error_code absent;
  const std::set<fs::path, std::greater<>> checkpoints(fs::directory_iterator(folder / "checkpoints", absent), {});
  for (const fs::path& checkpoint : checkpoints) {
    const Json state = read_or_empty(checkpoint / "state.json").value("state", Json());
    if (state.contains("settings") && state["settings"].is_object()) return state["settings"];
  }
  return Json::object();
}

Settings settings_in(const fs::path& folder) {
  Json settings = read_or_empty(folder / "config.toml");
  if (settings.empty()) settings = newest_saved_settings(folder);
  const bool is_whole = !settings.empty();
  if (!is_whole) settings = read_or_empty(folder / "gesso.toml");
  if (settings.contains("sample") && settings["sample"].contains("prompts")) {
    for (Json& prompt : settings["sample"]["prompts"]) {
      if (prompt.is_string()) prompt = Json{{"prompt", prompt}};
    }
  }
  Json values = dotted(settings);
  for (const char* own : {"version", "output.dir", "output.name"}) values.erase(own);
  return {.values = std::move(values), .is_whole = is_whole};
}

/// Null for a plugin's key, and for one without a default.
Json default_of(const std::string& key) {
  std::vector<std::string> names = split(key, ".");
  const auto table = std::ranges::find(host_schema(), names.empty() ? "" : names[0], &TableSchema::name);
  if (table == host_schema().end() || names.size() < 2) return {};
  names.erase(names.begin(), names.begin() + (table->repeats ? 2 : 1));
  const auto option = std::ranges::find(table->options, join(names, "."), &Option::name);
  return option == table->options.end() ? Json() : to_json(option->fallback);
}

/// A run that lacks a setting, because its release did, had the default.
bool differs(const std::string& key, const std::vector<Settings>& all) {
  const Json fallback = default_of(key);
  std::vector<Json> known;
  for (const auto& [values, is_whole] : all) {
    if (values.contains(key) || is_whole || (!fallback.is_null() && fallback != "auto" && !values.empty()))
      known.push_back(values.value(key, fallback));
  }
  return std::ranges::adjacent_find(known, std::not_equal_to()) != known.end();
}

Json differing_settings(const std::vector<fs::path>& folders) {
  std::vector<Settings> all;
  std::set<std::string> keys;
  for (const fs::path& folder : folders) {
    for (const auto& entry : all.emplace_back(settings_in(folder)).values.items()) keys.insert(entry.key());
  }
  Json differing = Json::object();
  for (const std::string& key : keys) {
    if (!differs(key, all)) continue;
    for (const Settings& one : all) differing[key].push_back(one.values.value(key, Json()));
  }
  return differing;
}

std::vector<double> values_of(const Series& series) {
  std::vector<double> values(series.size());
  std::ranges::transform(series, values.begin(), &Series::value_type::second);
  return values;
}

Json results_of(const fs::path& folder) {
  Json results{{"step", last_step(folder)}, {"updates", read_or_empty(folder / "plan.json").value("updates", Json())}};
  if (!results["updates"].is_number_integer()) results["updates"] = nullptr;
  for (const char* key : {"loss", "holdout_loss", "lowest_holdout_loss", "lowest_holdout_step", "seconds",
                          "seconds_per_update", "peak_bytes"})
    results[key] = nullptr;

  const auto metrics = read_metrics(folder, {"loss", "holdout_loss", "seconds", "peak_bytes"});
  if (const Series& losses = metrics.at("loss"); !losses.empty()) results["loss"] = losses.back().second;
  if (const Series& held = metrics.at("holdout_loss"); !held.empty()) {
    const auto [step, lowest] = std::ranges::min(held, {}, &Series::value_type::second);
    results["holdout_loss"] = held.back().second;
    results["lowest_holdout_loss"] = lowest;
    results["lowest_holdout_step"] = std::llround(step);
  }
  if (std::vector<double> seconds = values_of(metrics.at("seconds")); !seconds.empty()) {
    results["seconds"] = std::accumulate(seconds.begin(), seconds.end(), 0.0);
    std::ranges::sort(seconds);  // the median, since first steps also tune kernels
    results["seconds_per_update"] = std::midpoint(seconds[(seconds.size() - 1) / 2], seconds[seconds.size() / 2]);
  }
  if (const std::vector<double> peaks = values_of(metrics.at("peak_bytes")); !peaks.empty())
    results["peak_bytes"] = std::llround(std::ranges::max(peaks));
  return results;
}

/// The shortest end of its path that no other folder has.
std::string name_among(const fs::path& folder, const std::vector<fs::path>& all) {
  fs::path name = folder.filename();
  const auto ends_alike = [&](const fs::path& other) {
    return other != folder && other.string().ends_with("/" + name.string());
  };
  for (fs::path above = folder.parent_path(); above.has_filename() && std::ranges::any_of(all, ends_alike);
       above = above.parent_path())
    name = above.filename() / name;
  return name;
}

}  // namespace

Json compare_runs(const std::vector<fs::path>& folders) {
  Json runs = Json::array();
  for (const fs::path& folder : folders) {
    if (!is_run(folder)) {
      fail(folder.string(), " is not a run's folder, since it has no ledger.jsonl. Name the output.dir of each run, ",
           "as in gesso compare runs/*.");
    }
    const Json status = run_status(folder);
    Json run{{"path", folder.string()}, {"name", name_among(folder, folders)}, {"state", status["state"]}};
    if (status.value("message", Json()).is_string()) run["message"] = status["message"];
    run.update(results_of(folder));
    runs.push_back(std::move(run));
  }
  return {{"runs", runs}, {"settings", differing_settings(folders)}};
}

}  // namespace gesso
