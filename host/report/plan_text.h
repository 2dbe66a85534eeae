#pragma once

#include "util/json.h"

/// The result of `plan_json`, for people.
namespace gesso {

std::string plan_text(const Json& plan);

/// One line on what was chosen to save memory.
std::string memory_settings_text(const Json& plan);

}  // namespace gesso
