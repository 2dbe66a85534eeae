#pragma once

#include <string>
#include <string_view>

namespace gesso {

/// Python writes NaN and Infinity, which JSON does not have. They become null here.
inline std::string standard_json(std::string_view text) {
  std::string result;
  bool quoted = false;
  while (!text.empty()) {
    size_t odd = 0;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!quoted && text.starts_with(word)) odd = word.size();
    }
    if (text[0] == '"') quoted = !quoted;
    const std::string_view piece = text.substr(0, odd > 0 ? odd : text[0] == '\\' ? 2 : 1);
    result += odd > 0 ? "null" : piece;
    text.remove_prefix(piece.size());
  }
  return result;
}

}  // namespace gesso
