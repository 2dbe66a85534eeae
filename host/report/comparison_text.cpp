#include <algorithm>
#include <functional>

#include "config/document.h"
#include "report/comparison.h"
#include "util/printable.h"
#include "util/text.h"

namespace gesso {
namespace {

using Cells = std::vector<std::string>;

constexpr size_t column_gap = 2;
constexpr size_t usual_terminal = 120;

/// In characters of UTF-8.
size_t width_of(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (static_cast<unsigned char>(byte) & 0xc0) != 0x80; });
}

std::vector<size_t> column_widths(const std::vector<Cells>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Cells& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]) + column_gap);
  }
  return widths;
}

size_t table_width(const std::vector<Cells>& rows) {
  size_t total = 0;
  for (const size_t width : column_widths(rows)) total += width;
  return total;
}

std::vector<Cells> transposed(const std::vector<Cells>& rows) {
  std::vector<Cells> columns(rows[0].size());
  for (const Cells& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) columns[i].push_back(row[i]);
  }
  return columns;
}

std::string aligned(const std::vector<Cells>& rows) {
  const std::vector<size_t> widths = column_widths(rows);
  std::string text;
  for (const Cells& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) text.append(row[i]).append(widths[i] - width_of(row[i]), ' ');
    text.append(row.back()).append("\n");
  }
  return text;
}

/// Each has a label, and then a cell for each run.
std::vector<Cells> rows_of(const Json& comparison) {
  const Json& runs = comparison["runs"];
  std::vector<Cells> rows;
  const auto add = [&](const char* label, const char* needed, const std::function<std::string(const Json&)>& cell) {
    if (std::all_of(runs.begin(), runs.end(), [&](const Json& run) { return run[needed].is_null(); })) return;
    Cells& row = rows.emplace_back(Cells{label});
    for (const Json& run : runs) row.push_back(run[needed].is_null() ? "-" : cell(run));
  };
  add("Run", "name", [](const Json& run) { return run["name"].get<std::string>(); });
  for (const auto& [key, values] : comparison["settings"].items()) {
    Cells& row = rows.emplace_back(Cells{key});
    for (const Json& value : values) row.push_back(value.is_null() ? "-" : toml_value(value));
  }
  add("State", "state", [](const Json& run) { return run["state"].get<std::string>(); });
  add("Step", "step", [](const Json& run) {
    const bool is_short = !run["updates"].is_null() && run["step"] < run["updates"];
    return is_short ? concat(run["step"], " of ", run["updates"]) : to_text(run["step"]);
  });
  add("Last loss", "loss", [](const Json& run) { return with_digits(run["loss"], 4); });
  add("Last validation", "holdout_loss", [](const Json& run) { return with_digits(run["holdout_loss"], 5); });
  add("Lowest validation", "lowest_holdout_loss", [](const Json& run) {
    return concat(with_digits(run["lowest_holdout_loss"], 5), " at ", run["lowest_holdout_step"]);
  });
  add("Time", "seconds", [](const Json& run) { return format_duration(run["seconds"]); });
  add("A step", "seconds_per_update", [](const Json& run) { return with_digits(run["seconds_per_update"], 3) + " s"; });
  add("Peak memory", "peak_bytes", [](const Json& run) { return format_bytes(run["peak_bytes"]); });
  for (Cells& row : rows) std::ranges::transform(row, row.begin(), printable);
  return rows;
}

std::string remarks(const Json& comparison) {
  const Json& runs = comparison["runs"];
  std::string text = runs.size() > 1 && comparison["settings"].empty() ? "No setting differs.\n" : "";
  std::vector<const Json*> validated;
  for (const Json& run : runs) {
    if (!run["lowest_holdout_loss"].is_null()) validated.push_back(&run);
    if (!run.contains("message")) continue;
    const std::string message = run["message"];
    text += printable(concat(run["name"].get<std::string>(), ": ", message.substr(0, message.find('\n')))) + "\n";
  }
  if (validated.size() < 2) return text;
  const Json& best =
      *std::ranges::min(validated, {}, [](const Json* run) { return (*run)["lowest_holdout_loss"].get<double>(); });
  text += concat("The lowest validation loss is that of ", printable(best["name"]), ", at step ",
                 best["lowest_holdout_step"], ".\n");
  for (const auto& entry : comparison["settings"].items()) {
    const std::string& key = entry.key();
    if (key.starts_with("model.") || key.starts_with("data.") || key.starts_with("objective."))
      return concat(text, "Runs that differ in ", printable(key), " may not measure the same thing.\n");
  }
  return text;
}

}  // namespace

// A few runs read best as columns, and the many of a sweep as rows.
std::string comparison_text(const Json& comparison) {
  const std::vector<Cells> rows = rows_of(comparison);
  const std::vector<Cells> by_run = transposed(rows);
  const bool turns = table_width(rows) > std::max(usual_terminal, table_width(by_run));
  const std::string said = remarks(comparison);
  return aligned(turns ? by_run : rows) + (said.empty() ? "" : "\n" + said);
}

}  // namespace gesso
