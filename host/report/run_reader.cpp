#include "report/run_reader.h"

#include <charconv>
#include <cmath>
#include <fstream>

#include "checkpoint/run_status.h"
#include "config/document.h"
#include "files/child.h"
#include "files/mapped_file.h"
#include "files/safetensors_header.h"
#include "files/text_file.h"

namespace gesso {
namespace {

/// A line of metrics.jsonl starts with its numbers, and a full parse of 100,000 lines would take too long.
double number_in(std::string_view line, const std::string& key) {
  const size_t place = line.find(key);
  double value = NAN;
  if (place != std::string_view::npos)
    std::from_chars(line.data() + place + key.size(), line.data() + line.size(), value);
  return value;
}

std::string key_text(const std::string& name) { return concat('"', name, "\":"); }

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

std::map<std::string, Series> read_metrics(const fs::path& folder, const std::vector<std::string>& names) {
  std::map<std::string, Series> all;
  std::vector<std::pair<std::string, Series*>> wanted;
  wanted.reserve(names.size());
  for (const std::string& name : names) wanted.emplace_back(key_text(name), &all[name]);
  const std::string step_key = key_text("step");
  std::ifstream metrics(folder / "metrics.jsonl");
  for (std::string line; std::getline(metrics, line) && line.ends_with('}');) {
    const double step = number_in(line, step_key);
    if (!std::isfinite(step)) continue;
    for (const auto& [key, series] : wanted) {
      if (const double value = number_in(line, key); std::isfinite(value)) series->emplace_back(step, value);
    }
  }
  return all;
}

int64_t last_step(const fs::path& folder) {
  const std::string lines = tail_of(folder / "metrics.jsonl", 1 << 20);
  const size_t end = lines.rfind("}\n");
  const double step =
      end == std::string::npos ? 0 : number_in(lines.substr(lines.rfind('\n', end) + 1), key_text("step"));
  return std::isfinite(step) ? std::llround(step) : 0;
}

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

Json read_or_empty(const fs::path& file) {
  try {
    const std::string text = read_text(file, {.most_mebibytes = 100});
    const Json value = file.extension() == ".toml" ? parse_toml(text, file) : parse_json_or_null(text);
    return value.is_object() ? value : Json::object();
  } catch (const Error&) {
    return Json::object();
  }
}

}  // namespace gesso
