#include "config/dotted.h"

#include <gesso/error.h>

#include <algorithm>

namespace gesso {
namespace {

void add_dotted(const Json& value, const std::string& key, Json& flat) {
  if (!value.is_object() && !(value.is_array() && std::ranges::all_of(value, &Json::is_object))) {
    flat[key] = value;
    return;
  }
  for (const auto& [name, inner] : value.items()) add_dotted(inner, key.empty() ? name : concat(key, ".", name), flat);
}

}  // namespace

Json dotted(const Json& settings) {
  Json flat = Json::object();
  add_dotted(settings, "", flat);
  return flat;
}

}  // namespace gesso
