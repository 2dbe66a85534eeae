// What a model's own files say that it is.

#include "config/components.h"
#include "import/import.h"

namespace gesso::import {

std::string Import::family_in_files(const std::string& written) const {
  const auto found = find(written);
  std::error_code absent;
  if (!found || !(fs::is_regular_file(*found, absent) || fs::is_regular_file(*found / "model_index.json", absent)))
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
