#pragma once

#include <gesso/runtime/json_limits.h>
#include <nlohmann/json.hpp>

#include <string>

namespace gesso {

/// Keeps keys in the order they were added, which is the order in which people should read them.
using Json = nlohmann::ordered_json;

/// File names need not be UTF-8, and must not stop a run, so stray bytes are replaced.
inline std::string to_text(const Json& value, int indent = -1) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace gesso
