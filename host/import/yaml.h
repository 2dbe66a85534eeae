#pragma once

#include "util/json.h"

namespace gesso::import {

/// One document, with its aliases and merge keys filled in. Plain values have the types of YAML 1.1, as in Python, and
/// 1e-4 is a number. Past 64 levels, 20,000 values or 4 MB, aliases included, it is an `Error` that starts with `name`.
Json parse_yaml(const std::string& text, const std::string& name);

}  // namespace gesso::import
