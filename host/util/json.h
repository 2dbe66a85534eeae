#pragma once

#include <gesso/runtime/parse_json.h>
#include <nlohmann/json.hpp>

#include <string>
#include <utility>

namespace gesso {

/// Keeps keys in the order they were added, which is the order in which people should read them.
using Json = nlohmann::ordered_json;

/// From nlohmann 3.11.3 on, a JSON argument makes the library's own `concat` the best match, unless all arguments are
/// constant. This one is more specialised.
template <class First, class... Rest>
  requires((std::is_same_v<std::remove_cvref_t<First>, Json> || ... ||
            std::is_same_v<std::remove_cvref_t<Rest>, Json>) &&
           !(std::is_const_v<std::remove_reference_t<First>> && ... && std::is_const_v<std::remove_reference_t<Rest>>))
std::string concat(First&& first, Rest&&... rest) {
  return gesso::concat(std::as_const(first), std::as_const(rest)...);
}

/// File names need not be UTF-8, and must not stop a run, so stray bytes are replaced.
inline std::string to_text(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace gesso
