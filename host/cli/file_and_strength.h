#pragma once

#include <gesso/error.h>

#include <charconv>
#include <cmath>
#include <optional>

#include "files/paths.h"

namespace gesso {

/// FILE or FILE:STRENGTH. A file that has the whole text as its name comes first. `flag` starts an `Error`.
inline std::pair<fs::path, std::optional<double>> file_and_strength(const std::string& text, std::string_view flag) {
  const size_t colon = text.rfind(':');
  if (std::error_code absent; colon == std::string::npos || fs::exists(text, absent)) return {text, {}};
  double strength = 0;
  const char* end = std::to_address(text.end());
  const char* start = &text[colon + 1];
  if (const auto read = std::from_chars(start + (*start == '+' ? 1 : 0), end, strength);
      read.ec != std::errc() || read.ptr != end)
    return {text, {}};
  if (!std::isfinite(strength)) fail(flag, " ", text, " has a strength that is not a finite number. Change it.");
  return {text.substr(0, colon), strength};
}

}  // namespace gesso
