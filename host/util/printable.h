#pragma once

#include <string>
#include <string_view>

namespace gesso {

/// A stranger's UTF-8 for a terminal, on one line. Line ends and tabs become spaces. Other control characters, and
/// those that turn the direction of text, become U+FFFD.
inline std::string printable(const std::string& text) {
  std::string shown;
  for (size_t i = 0; i < text.size();) {
    const auto byte = [&](size_t ahead) { return i + ahead < text.size() ? text[i + ahead] & 0xff : 0; };
    const bool turns = byte(0) == 0xe2 && ((byte(1) == 0x80 && byte(2) >= 0xa8 && byte(2) <= 0xae) ||
                                           (byte(1) == 0x81 && byte(2) >= 0xa6 && byte(2) <= 0xa9));
    const bool is_upper_control = byte(0) == 0xc2 && byte(1) >= 0x80 && byte(1) <= 0x9f;
    if (std::string_view("\t\n\r").find(text[i]) != std::string_view::npos) {
      shown += ' ';
    } else if (turns || is_upper_control || byte(0) < 0x20 || byte(0) == 0x7f) {
      shown += "\uFFFD";
    } else {
      shown += text[i];
    }
    i += turns ? 3 : (is_upper_control ? 2 : 1);
  }
  return shown;
}

/// If it is longer, the whole characters among its first `most` bytes, and then `ending`.
inline std::string cut_short(std::string text, size_t most, const char* ending) {
  if (text.size() <= most) return text;
  while (most > 0 && (text[most] & 0xc0) == 0x80) --most;
  return text.replace(most, text.size(), ending);
}

}  // namespace gesso
