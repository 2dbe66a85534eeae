#pragma once

#include "util/json.h"

namespace gesso {

/// The times in the result of `plan_json`, for people.
std::string time_text(const Json& plan);

/// What `gesso plan --gpu list` prints.
Json cards_json();
std::string cards_text();

}  // namespace gesso
