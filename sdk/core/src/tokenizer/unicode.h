#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

/// UTF-8 text. All but `is_utf8` expect it to be valid.
namespace gesso::unicode {

using Pieces = std::vector<std::string_view>;

/// The inside of a character class for Unicode's White_Space, which is not quite PCRE2's \s.
inline const std::string white_space = R"(\t-\r\x{85}\p{Z})";

bool is_utf8(std::string_view text);
std::string encode(int32_t code_point);
Pieces characters(std::string_view text);
Pieces graphemes(std::string_view text);
std::string composed(std::string_view text);
std::string lowercase(std::string_view text);

class Pattern {
 public:
  explicit Pattern(const std::string& expression);

  /// The matches, left to right. The expression must not match empty text.
  Pieces matches(std::string_view text) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace gesso::unicode
