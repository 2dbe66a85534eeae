#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "config/dotted.h"
#include "config/schema.h"
#include "files/atomic_write.h"
#include "plan/starting_values.h"
#include "trainables/trainables.h"
#include "util/text.h"

namespace gesso {
namespace {

Json::json_pointer place_of(const std::string& key) { return Json::json_pointer("/" + join(split(key, "."), "/")); }

/// A new config, with a comment beside some of its values.
class NewConfig {
 public:
  explicit NewConfig(fs::path folder) : folder_(std::move(folder)) {}

  /// The first value for a key stays. Returns whether this is it.
  bool offer(const std::string& key, const Json& value, const std::string& comment = "") {
    if (settings_.contains(place_of(key))) return false;
    settings_[place_of(key)] = value;
    comments_[key] = comment;
    return true;
  }

  std::string text() const {
    std::string text =
        concat("# `gesso plan` shows what this would do, and `gesso train` does it.\nversion = ", config_version, "\n");
    for (const TableSchema& table : host_schema()) {
      if (!settings_.contains(table.name)) continue;
      if (!table.repeats) {
        text += concat("\n[", table.name, "]\n", lines_of(table.name));
        continue;
      }
      for (size_t i = 0; i < settings_[table.name].size(); ++i)
        text += concat("\n[[", table.name, "]]\n", lines_of(concat(table.name, ".", i)));
    }
    return text;
  }

 private:
  std::string lines_of(const std::string& table) const {
    std::string lines;
    for (const auto& [name, value] : settings_[place_of(table)].items()) {
      const std::string key = concat(table, ".", name);
      const std::string comment = comments_.contains(key) ? comments_.at(key) : "";
      lines += concat(name, " = ", toml_value(movable(value)), comment.empty() ? "" : "  # ", comment, "\n");
    }
    return lines;
  }

  /// Paths below the config are relative, so that they can move together.
  Json movable(Json value) const {
    if (value.is_structured()) {
      for (Json& inner : value) inner = movable(inner);
    }
    const fs::path path = value.is_string() ? value.get<std::string>() : "";
    if (!path.is_absolute()) return value;
    const fs::path relative = path.lexically_relative(folder_);
    return *relative.begin() == ".." ? value : Json(relative.string());
  }

  fs::path folder_;
  Json settings_ = Json::object();
  std::map<std::string, std::string> comments_;
};

/// Those of the settings that a key on the command line stands for, which may be a whole table.
std::vector<std::string> keys_under(const std::string& key, const Json& settings) {
  const auto is_in = [](const std::string& inner, const std::string& outer) {
    return (inner + ".").starts_with(outer + ".");
  };
  if (is_in(key, "sample.prompts")) return {"sample.prompts"};
  std::vector<std::string> keys;
  const Json all = dotted(settings);
  for (const auto& entry : all.items()) {
    if (is_in(entry.key(), key) || is_in(key, entry.key())) keys.push_back(entry.key());
  }
  return keys;
}

}  // namespace

void init_command(const Arguments& arguments, Catalog& catalog) {
  const fs::path folder = resolve(fs::current_path(), arguments.folder);
  const fs::path file = folder / "gesso.toml";
  const fs::path data = resolve(fs::current_path(), arguments.data);
  if (fs::exists(file)) fail(file.string(), " already exists. Edit it, or name another folder.");
  if (!fs::is_directory(data)) fail(data.string(), " is not a folder. Give --data the folder of images.");
  Arguments whole = arguments;
  whole.changes.insert(whole.changes.begin(),
                       {.origin = "--data", .key = "data.0.path", .value = to_text(data.string())});
  const Config config = config_from(whole, catalog, Need::model);
  const OpenedModel opened = open_model(config);

  NewConfig written(folder);
  const auto keep = [&](const std::string& key, const std::string& comment = "") {
    if (config.settings.contains(place_of(key))) written.offer(key, config.settings[place_of(key)], comment);
  };
  keep("model.path", opened.info().name);
  keep("adapter.name", "`gesso plugins` lists the choices; \"none\" trains all weights");
  keep("data.0.path", "images, each with a .txt caption");
  keep("optimizer.name", "`gesso plugins` lists the choices");
  keep("scheduler.name");
  for (const Arguments::Change& change : arguments.changes) {
    if (!change.value) continue;
    for (const std::string& key : keys_under(change.key, config.settings)) keep(key);
  }
  const fs::path runs = (is_within(folder, data) ? data.parent_path() : folder) / "runs";
  written.offer("output.dir", (runs / config.output.name).string());
  for (const auto& [key, value, reason] : starting_values(config, opened)) {
    if (written.offer(key, value, reason) && key.ends_with(".inputs"))
      log::warn(concat(key, " is still to be filled in. ", reason, "."));
  }
  keep("train.batch_size");

  write_file(file, written.text());
  std::cout << file.string() << '\n';
  log::info("Next: gesso train" +
            (folder == fs::current_path() ? "" : " " + (arguments.folder / "gesso.toml").string()));
}

}  // namespace gesso
