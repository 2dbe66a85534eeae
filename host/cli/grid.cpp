#include "run/grid.h"

#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "config/components.h"
#include "data/markers.h"
#include "data/pixels.h"
#include "data/png_metadata.h"
#include "data/sheet.h"
#include "files/atomic_write.h"
#include "files/changes.h"
#include "report/run_reader.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr const char* smaller_sheet =
    "Pass fewer strengths, fewer prompts with --prompt or a smaller --set sample.size=512x512, or move some exports "
    "out of exports/.";

Config config_of_run(Arguments arguments, Catalog& catalog) {
  const fs::path& run = arguments.runs[0];
  arguments.config = run / "config.toml";
  if (!RunFolder::exists(run) || !fs::exists(arguments.config))
    fail(run.string(), " is not the folder of a run that has begun: it lacks ledger.jsonl or config.toml. Name one.");
  return config_from(arguments, catalog, Need::model);
}

bool has_strength(const Config& config) {
  return config.trains(Trainable::Kind::adapter) || !config.is_frozen(Role::side_network);
}

std::vector<double> strengths_of(const Arguments& arguments, const Config& config) {
  if (arguments.strengths.empty()) return {1};
  if (!has_strength(config))
    fail("--strengths scales an adapter or a ControlNet, but this run trained neither. Remove it.");
  for (const double strength : arguments.strengths) {
    if (!std::isfinite(strength)) fail("--strengths has ", strength, ", which is not a finite number. Change it.");
  }
  return arguments.strengths;
}

std::vector<Prompt> prompts_of(const Arguments& arguments, const Config& config) {
  std::vector<Prompt> prompts = arguments.prompts.empty() ? config.sample.prompts : std::vector<Prompt>();
  Prompt given = config.sample.defaults;
  if (given.images.empty() && !config.sample.prompts.empty()) {
    given.images = config.sample.prompts[0].images;
    given.mask = config.sample.prompts[0].mask;
  }
  for (const std::string& text : arguments.prompts) prompts.emplace_back(given).text = text;
  if (prompts.empty()) fail("The run has no sample.prompts. Say what to draw with --prompt.");
  const std::string& trigger = config.data.at(0).captions.trigger;
  for (Prompt& prompt : prompts) {
    if (!trigger.empty()) prompt.text = with_markers_filled(prompt.text, trigger);
  }
  return prompts;
}

/// The validation loss is that of the plain weights, and so not an EMA's.
Json columns_of(const Config& config, const std::vector<SavedExport>& exports) {
  const Series series = read_metrics(config.output.dir, {"holdout_loss"})["holdout_loss"];
  const std::map<double, double> losses(series.begin(), series.end());
  Json columns{{{"label", config.trains(Trainable::Kind::adapter) ? "No adapter" : "Base model"}, {"step", 0}}};
  std::optional<size_t> lowest;
  for (const SavedExport& one : exports) {
    const bool is_ema = one.which == Weights::ema;
    const fs::path& file = one.weights.empty() ? one.embeddings[0] : one.weights;
    Json column{{"label", concat("Step ", one.step, is_ema ? " EMA" : "")},
                {"step", one.step},
                {"export", file.lexically_relative(config.output.dir).string()}};
    if (is_ema) column["ema"] = true;
    if (const auto loss = losses.find(static_cast<double>(one.step)); loss != losses.end() && !is_ema) {
      column["validation_loss"] = loss->second;
      if (!lowest || loss->second < columns[*lowest]["validation_loss"].get<double>()) lowest = columns.size();
    }
    columns.push_back(column);
  }
  if (lowest) columns[*lowest]["lowest"] = true;
  return columns;
}

/// Each prompt at each strength.
Json rows_of(const Config& config, const Grid& grid, const std::vector<double>& strengths) {
  Json rows = Json::array();
  for (const SampleJob& job : grid.jobs()) {
    for (const double strength : strengths) {
      rows.push_back(sample_metadata(job, grid.info(), config.model));
      if (has_strength(config)) rows.back()["strength"] = strength;
    }
  }
  return rows;
}

Sheet sheet_for(const Json& columns, const Json& rows) {
  std::vector<Sheet::Column> heads;
  for (const Json& column : columns) {
    std::string label = column["label"];
    if (column.contains("validation_loss")) label += "\nVal. loss " + with_digits(column["validation_loss"], 5);
    heads.push_back({label + (column.contains("lowest") ? "\nLowest" : ""), column.contains("lowest")});
  }
  std::vector<Sheet::Row> sides;
  for (const Json& row : rows) {
    const std::string strength = row.contains("strength") ? concat(", strength ", row["strength"].get<double>()) : "";
    sides.push_back(
        {concat("Seed ", row["seed"], strength, ": ", join(split(row["prompt"].get<std::string>(), "\r\n"), " ")),
         {row["width"], row["height"]}});
  }
  return {heads, sides, smaller_sheet};
}

Json metadata_of(const Sheet& sheet, const Json& columns, const Json& rows) {
  Json cells = Json::array();
  for (size_t row = 0; row < rows.size(); ++row) {
    for (size_t column = 0; column < columns.size(); ++column) {
      cells.push_back({{"row", row},
                       {"column", column},
                       {"x", sheet.left(column)},
                       {"y", sheet.top(row)},
                       {"width", rows[row]["width"]},
                       {"height", rows[row]["height"]}});
    }
  }
  Json metadata = rows[0];  // for the readers that know only one prompt
  metadata.erase("strength");
  metadata["grid"] = {{"columns", columns}, {"rows", rows}, {"cells", cells}};
  return metadata;
}

}  // namespace

void grid_command(const Arguments& arguments, Catalog& catalog) {
  require_png_name(arguments.out);
  notice_changed_files();
  const Config config = config_of_run(arguments, catalog);
  const std::vector<double> strengths = strengths_of(arguments, config);
  const std::vector<SavedExport> exports = saved_exports(config);
  if (exports.empty()) {
    fail(arguments.runs[0].string(), " has no export yet. Wait for one, or write one from a checkpoint with ",
         "`gesso export`.");
  }
  const Grid grid(config, exports, strengths, prompts_of(arguments, config),
                  adapter_kinds(catalog, config.adapter.kind.name));
  const Json columns = columns_of(config, exports);
  const Json rows = rows_of(config, grid, strengths);
  Sheet sheet = sheet_for(columns, rows);
  write_file(Draft(arguments.out).path(), "");  // a folder that cannot be written must show before the slow part

  grid.draw([&](Grid::Variant variant, size_t prompt, const Tensor& pixels) {
    const Tensor rgb = rgb_of(pixels);
    if (!rgb.defined()) {
      return log::warn(concat("Prompt ", prompt + 1, " came out as NaN under \"",
                              columns[variant.column]["label"].get<std::string>(), "\", so that cell stays grey."));
    }
    for (size_t i = 0; i < strengths.size(); ++i) {
      if (variant.column == 0 || i == variant.strength)
        sheet.put(prompt * strengths.size() + i, variant.column, rgb.const_data_ptr<uint8_t>());
    }
  });
  require_intact_mappings();
  write_file(arguments.out, with_metadata(sheet.png(), metadata_of(sheet, columns, rows)));
  std::cout << arguments.out.string() << '\n';
}

}  // namespace gesso
