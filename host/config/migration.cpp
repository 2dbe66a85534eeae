#include "config/migration.h"

#include "config/schema.h"

namespace gesso {
namespace {

/// Version 1 is the first. A change of format adds its entries here, and raises `config_version`.
const std::vector<Migration> migrations;

Json::json_pointer place_of(std::string key) {
  std::ranges::replace(key, '.', '/');
  return Json::json_pointer(concat("/", key));
}

void apply(const Migration& step, Json& table, const std::string& name, std::vector<std::string>& changes) {
  const Json::json_pointer place = place_of(step.key);
  if (!table.contains(place)) return;
  const Json before = table[place];
  const Json after = step.convert != nullptr ? step.convert(before) : before;
  table[place.parent_pointer()].erase(place.back());
  if (!step.new_key.empty()) table[place_of(step.new_key)] = after;
  changes.push_back(
      concat(name, ".", step.key, " = ", to_text(before), " of version ", step.version, " is ",
             step.new_key.empty() ? "dropped" : concat("now ", name, ".", step.new_key, " = ", to_text(after)),
             ", because ", step.reason, "."));
}

}  // namespace

std::vector<std::string> migrate(Json& settings) { return migrate(settings, migrations, config_version); }

std::vector<std::string> migrate(Json& settings, std::span<const Migration> steps, int64_t newest) {
  const Json version = settings.value("version", Json(1));
  std::vector<std::string> changes;
  if (!version.is_number_integer() || version < 1 || version >= newest) return changes;
  for (const Migration& step : steps) {
    if (version > step.version || !settings.contains(step.table)) continue;
    Json& tables = settings[step.table];
    if (!tables.is_array()) apply(step, tables, step.table, changes);
    for (size_t i = 0; tables.is_array() && i < tables.size(); ++i)
      apply(step, tables[i], concat(step.table, ".", i), changes);
  }
  settings["version"] = newest;
  return changes;
}

}  // namespace gesso
