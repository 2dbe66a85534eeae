#include "web/run_view.h"

#include <charconv>
#include <cmath>
#include <fstream>
#include <set>

#include "checkpoint/run_status.h"
#include "config/document.h"
#include "files/child.h"
#include "files/mapped_file.h"
#include "files/safetensors_header.h"
#include "files/text_file.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso::web {
namespace {

constexpr size_t most_points = 600;
constexpr int64_t log_bytes = 16 << 10;

/// A line of metrics.jsonl starts with its numbers, and a full parse of 100,000 lines would take too long.
double number_in(std::string_view line, const std::string& key) {
  const size_t place = line.find(key);
  double value = NAN;
  if (place != std::string_view::npos)
    std::from_chars(line.data() + place + key.size(), line.data() + line.size(), value);
  return value;
}

std::string key_text(const char* name) { return concat('"', name, "\":"); }

int64_t last_step(const fs::path& folder) {
  const std::string lines = tail_of(folder / "metrics.jsonl", 1 << 20);
  const size_t end = lines.rfind("}\n");
  const double step =
      end == std::string::npos ? 0 : number_in(lines.substr(lines.rfind('\n', end) + 1), key_text("step"));
  return std::isfinite(step) ? std::llround(step) : 0;
}

/// Steps and values. Long runs are averaged over equal stretches.
Json thinned(const std::vector<std::pair<double, double>>& points) {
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

Json curves(const fs::path& folder) {
  constexpr std::array names{"loss", "holdout_loss", "lr", "seconds", "peak_bytes", "reserved_bytes"};
  std::array<std::vector<std::pair<double, double>>, names.size()> points;
  std::array<std::string, names.size()> keys;
  std::ranges::transform(names, keys.begin(), key_text);
  const std::string step_key = key_text("step");
  std::ifstream metrics(folder / "metrics.jsonl");
  for (std::string line; std::getline(metrics, line) && line.ends_with('}');) {
    const double step = number_in(line, step_key);
    for (size_t i = 0; i < names.size(); ++i) {
      if (const double value = number_in(line, keys[i]); std::isfinite(value)) points[i].emplace_back(step, value);
    }
  }
  Json result;
  for (size_t i = 0; i < names.size(); ++i) result[names[i]] = thinned(points[i]);
  return result;
}

/// Relative to the run's folder, and whole: Gesso's unfinished files are hidden ones.
std::set<fs::path> files_under(const fs::path& folder, const fs::path& name) {
  std::set<fs::path> files;
  std::error_code absent;
  if (fs::is_regular_file(folder / name, absent)) return {name};
  for (const fs::path& entry : fs::directory_iterator(folder / name, absent)) {
    if (!entry.filename().string().starts_with('.') && !fs::is_symlink(entry, absent))
      files.merge(files_under(folder, name / entry.filename()));
  }
  return files;
}

void verify_exports(const fs::path& folder, const Json& names) {
  if (names.empty()) fail("The run ended without an export.");
  for (const std::string name : names) {
    const std::set<fs::path> files =
        is_within(folder / name, folder / "exports") ? files_under(folder, name) : std::set<fs::path>();
    if (files.empty()) fail(name, " is missing. Resume to write it again.");
    for (const fs::path& file : files) {
      if (file.extension() == ".safetensors") parse_safetensors(MappedFile(folder / file).bytes(), file);
    }
  }
}

/// Empty if it is missing or damaged.
Json read_or_empty(const fs::path& file) {
  try {
    const std::string text = read_text(file, {.most_mebibytes = 100});
    const Json value = file.extension() == ".toml" ? parse_toml(text, file) : parse_json_or_null(text);
    return value.is_object() ? value : Json::object();
  } catch (const Error&) {
    return Json::object();
  }
}

/// Samples are called NAME-STEP-PROMPT.png.
Json samples(const fs::path& folder) {
  Json list = Json::array();
  for (const fs::path& file : files_under(folder, "samples")) {
    const std::vector<std::string> parts = split(file.stem().string(), "-");
    std::error_code gone;
    if (file.extension() != ".png" || parts.size() < 3) continue;
    list.push_back({{"file", file.string()},
                    {"step", std::strtoll(parts[parts.size() - 2].c_str(), nullptr, 10)},
                    {"prompt", std::strtoll(parts.back().c_str(), nullptr, 10)},
                    {"stamp", concat(fs::last_write_time(folder / file, gone).time_since_epoch().count())}});
  }
  return list;
}

}  // namespace

bool is_run(const fs::path& folder) {
  std::error_code unreadable;
  return fs::exists(folder / "ledger.jsonl", unreadable) ||
         (fs::exists(folder / "status.json", unreadable) && fs::exists(folder / "gesso.toml", unreadable));
}

std::string cause_of_failure(const fs::path& folder) {
  const std::string error = last_error(tail_of(folder / "console.log", 1 << 20));
  return error.empty() ? "The process ended without a word. It was killed, perhaps because the machine ran out of "
                         "memory or restarted. "
                         "Resume to continue from the newest checkpoint."
                       : error;
}

Json run_status(const fs::path& folder) {
  const Json before = read_status(folder);
  if (is_marked_alive(folder / "train.log") || is_marked_alive(folder / "console.log")) return {{"state", "running"}};
  const Json status = read_status(folder);
  if (status != before) return run_status(folder);  // it has just started or ended
  try {
    const std::string state = status.value("state", "stopped");
    if (state == "running") fail(cause_of_failure(folder));
    if (state == "finished") verify_exports(folder, status.value("exports", Json::array()));
    return status.empty() ? Json{{"state", state}} : status;
  } catch (const std::exception& error) {
    return {{"state", "failed"}, {"message", error.what()}};
  }
}

Json run_summary(const fs::path& folder) {
  const Json plan = read_or_empty(folder / "plan.json");
  Json summary = run_status(folder);
  std::error_code absent;
  const auto changed = std::chrono::file_clock::to_sys(fs::last_write_time(folder / "status.json", absent));
  summary.update({{"path", folder.string()},
                  {"name", folder.filename().string()},
                  {"changed", absent ? 0 : std::chrono::system_clock::to_time_t(changed)},
                  {"step", last_step(folder)},
                  {"updates", plan.value("updates", Json())},
                  {"model", plan.value("model", Json())},
                  {"budget_bytes", plan.value("budget_bytes", Json())}});
  return summary;
}

Json run_details(const fs::path& folder) {
  Json details = run_summary(folder);
  Json exports = Json::array();
  for (const fs::path& file : files_under(folder, "exports")) {
    std::error_code gone;
    if (const auto bytes = fs::file_size(folder / file, gone); !gone)
      exports.push_back({{"file", file.string()}, {"bytes", bytes}});
  }
  const std::string log = tail_of(folder / "train.log", log_bytes);
  details.update(
      {{"curves", curves(folder)},
       {"prompts", read_or_empty(folder / "config.toml").value(Json::json_pointer("/sample/prompts"), Json::array())},
       {"samples", samples(folder)},
       {"exports", exports},
       {"log", without_secrets(log.empty() ? tail_of(folder / "console.log", log_bytes) : log)}});
  return details;
}

}  // namespace gesso::web
