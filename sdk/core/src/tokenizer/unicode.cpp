#include "unicode.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <gesso/error.h>
#include <pcre2.h>
#include <utf8proc.h>

#include <array>
#include <cstdlib>

namespace gesso::unicode {
namespace {

const uint8_t* bytes(std::string_view text) { return reinterpret_cast<const uint8_t*>(text.data()); }

/// The length of the first character, which is negative if it is not valid.
ptrdiff_t first_character(std::string_view text, int32_t& code_point) {
  return utf8proc_iterate(bytes(text), std::ssize(text), &code_point);
}

int32_t decode(std::string_view character) {
  int32_t code_point = 0;
  first_character(character, code_point);
  return code_point;
}

}  // namespace

bool is_utf8(std::string_view text) {
  for (int32_t code_point = 0; !text.empty();) {
    const ptrdiff_t length = first_character(text, code_point);
    if (length < 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string encode(int32_t code_point) {
  std::array<uint8_t, 4> buffer{};
  return {buffer.begin(), buffer.begin() + utf8proc_encode_char(code_point, buffer.data())};
}

Pieces characters(std::string_view text) {
  Pieces found;
  for (int32_t code_point = 0; !text.empty(); text.remove_prefix(found.back().size())) {
    found.push_back(text.substr(0, std::max<ptrdiff_t>(1, first_character(text, code_point))));
  }
  return found;
}

Pieces graphemes(std::string_view text) {
  Pieces found;
  int32_t state = 0;
  int32_t previous = 0;
  for (const std::string_view character : characters(text)) {
    const int32_t current = decode(character);
    if (found.empty() || utf8proc_grapheme_break_stateful(previous, current, &state)) {
      found.push_back(character);
    } else {
      found.back() = {found.back().data(), found.back().size() + character.size()};
    }
    previous = current;
  }
  return found;
}

std::string composed(std::string_view text) {
  uint8_t* result = nullptr;
  const ptrdiff_t length =
      utf8proc_map(bytes(text), std::ssize(text), &result,
                   static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));  // NOLINT(*EnumCastOutOfRange)
  if (length < 0) fail("Cannot normalise text: ", utf8proc_errmsg(length));
  const std::unique_ptr<uint8_t, decltype(&std::free)> owner(result, &std::free);
  return {result, result + length};
}

std::string lowercase(std::string_view text) {
  constexpr int32_t dotted_capital_i = 0x130;  // the one letter whose lower case is two characters
  std::string result;
  for (const std::string_view character : characters(text)) {
    const int32_t code_point = decode(character);
    result += code_point == dotted_capital_i ? "i\u0307" : encode(utf8proc_tolower(code_point));
  }
  return result;
}

Pattern::Pattern(const std::string& expression) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(bytes(expression), expression.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) fail("The tokenizer's pattern ", expression, " is not valid at character ", offset, ".");
  code_ = std::shared_ptr<pcre2_code>(code, &pcre2_code_free);
}

Pieces Pattern::matches(std::string_view text) const {
  const auto* code = static_cast<const pcre2_code*>(code_.get());
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create_from_pattern(code, nullptr), &pcre2_match_data_free);
  Pieces found;
  // A tokenizer's file may bring a pattern that can match an empty text, and such a match would never move on.
  for (size_t from = 0; from < text.size();) {
    if (pcre2_match(code, bytes(text), text.size(), from, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), nullptr) <
        0)
      break;
    const size_t* range = pcre2_get_ovector_pointer(match.get());
    found.push_back(text.substr(range[0], range[1] - range[0]));
    from = range[1];
  }
  return found;
}

}  // namespace gesso::unicode
