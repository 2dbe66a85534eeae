#include "import/onetrainer_versions.h"

#include "fuzz.h"

namespace {

using gesso::Json;

/// No key is lost, and each of today's names leads to one.
void check(const Json& file, const Json& migrated) {
  const Json& values = migrated.at("values");
  for (const auto& [key, value] : file.items()) require(value.is_object() || values.contains(key));
  for (const auto& [name, entry] : migrated.at("names").items()) {
    const std::string key = entry;
    require(values.contains(key) && !migrated.at("implied").contains(name));
    // The importer finds the file's prefix for an optimizer's option by this.
    if (name.starts_with("optimizer.")) require(key.ends_with(name.substr(name.find('.') + 1)));
  }
}

}  // namespace

void fuzz(std::string_view input) {
  namespace onetrainer = gesso::import::onetrainer;
  const Json file = gesso::parse_json(input, "input", {.discard_invalid = true});
  check(file, onetrainer::migrate_config(file, input.size() % 2 == 0));
  for (const Json& entry : file.value("concepts", Json())) check(entry, onetrainer::migrate_concept(entry));
}
