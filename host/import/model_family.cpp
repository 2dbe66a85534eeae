// What a model's own files say that it is.

#include "config/components.h"
#include "import/import.h"

namespace gesso::import {

std::string Import::family_in_files(const std::string& written) const {
  const auto found = find(written);
  std::error_code absent;
  const auto has = [&](const char* index) { return fs::is_regular_file(*found / index, absent); };
  if (!found || !(fs::is_regular_file(*found, absent) || has("model_index.json") || has("modular_model_index.json")))
    return "";
  const Document none;
  const Table table{.document = none, .key = "model", .values = {{"path", found->string()}}};
  try {
    return choose_family(table, catalog_).name;
  } catch (const Error& error) {
    const std::string what = error.what();
    const std::string origin = none.origin("model.path") + ": ";
    return what.starts_with(origin) ? what.substr(origin.size()) : what;
  }
}

}  // namespace gesso::import
