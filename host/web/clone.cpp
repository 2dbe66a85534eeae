#include "checkpoint/moved_run.h"
#include "checkpoint/run_folder.h"
#include "web/form.h"
#include "web/runs.h"

namespace gesso::web {
namespace {

void drop_defaults(Json& values, const Json& options) {
  for (const Json& option : options) {
    std::string name = "/" + option["name"].get<std::string>();
    std::ranges::replace(name, '.', '/');
    const Json::json_pointer place(name);
    if (!values.contains(place) || values[place] != option["default"]) continue;
    const Json::json_pointer parent = place.parent_pointer();
    values[parent].erase(place.back());
    if (!parent.empty() && values[parent].empty()) values[parent.parent_pointer()].erase(parent.back());
  }
}

void drop_table_defaults(Json& values, const Json& table) {
  drop_defaults(values, table["options"]);
  if (!table.contains("selector")) return;
  const auto selector =
      std::ranges::find_if(table["options"], [&](const Json& option) { return option["name"] == table["selector"]; });
  const Json name = values.value(table["selector"].get<std::string>(), (*selector)["default"]);
  for (const auto& [own, plugin] : table["plugins"].items()) {
    if (name == own || name == "auto") drop_defaults(values, plugin["options"]);
  }
}

}  // namespace

Json Form::clone(const fs::path& run) const {
  Document config(roots_.confined(config_of(run)));
  follow_moved_run(config);
  const auto value = [&](const char* place) { return config.root().value(Json::json_pointer(place), Json()); };
  config.unset("output.dir");
  if (value("/cache/dir") == (user_cache_folder() / "encoded").string()) config.unset("cache.dir");
  if (value("/output/export_every") == value("/output/save_every")) config.unset("output.export_every");
  // A run's own config has every setting, which would hide those that were chosen.
  Json settings = config.root();
  for (const auto& [name, values] : settings.items()) {
    if (!schema_.contains(name)) continue;
    if (values.is_object()) drop_table_defaults(values, schema_[name]);
    if (!values.is_array()) continue;
    for (Json& entry : values) drop_table_defaults(entry, schema_[name]);
  }
  settings["output"]["name"] = unused_folder(run).filename().string();
  return settings;
}

}  // namespace gesso::web
