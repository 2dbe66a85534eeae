#include "character_map.h"

#include <gesso/error.h>

#include <cstring>

#include "unicode.h"

namespace gesso {
namespace {

// The fields of a unit of the double array.
uint32_t offset(uint32_t unit) { return (unit >> 10) << ((unit & 0x200) >> 6); }
uint32_t label(uint32_t unit) { return unit & 0x800000ff; }
uint32_t value(uint32_t unit) { return unit & 0x7fffffff; }
bool has_leaf(uint32_t unit) { return (unit & 0x100) != 0; }

}  // namespace

CharacterMap::CharacterMap(std::string_view table) {
  if (table.empty()) return;
  uint32_t trie_bytes = 0;
  if (table.size() >= sizeof trie_bytes) std::memcpy(&trie_bytes, table.data(), sizeof trie_bytes);
  if (trie_bytes < sizeof(uint32_t) || trie_bytes > table.size() - sizeof trie_bytes) {
    fail("A tokenizer's character map is damaged. Download the model's tokenizer folders again.");
  }
  table.remove_prefix(sizeof trie_bytes);
  trie_.resize(trie_bytes / sizeof(uint32_t));
  std::memcpy(trie_.data(), table.data(), trie_.size() * sizeof(uint32_t));
  replacements_ = table.substr(trie_bytes);
}

std::optional<std::string_view> CharacterMap::replacement(std::string_view key) const {
  if (trie_.empty()) return std::nullopt;
  uint32_t node = offset(trie_[0]);
  for (const char character : key) {
    const auto byte = static_cast<uint8_t>(character);
    node ^= byte;
    if (byte == 0 || node >= trie_.size() || label(trie_[node]) != byte) break;
    const uint32_t unit = trie_[node];
    node ^= offset(unit);
    if (has_leaf(unit) && node < trie_.size() && value(trie_[node]) < replacements_.size()) {
      const std::string_view found = replacements_.c_str() + value(trie_[node]);
      if (unicode::is_utf8(found)) return found;
    }
  }
  return std::nullopt;
}

std::string CharacterMap::operator()(std::string_view text) const {
  constexpr size_t longest_whole_grapheme = 5;
  std::string result;
  for (const std::string_view grapheme : unicode::graphemes(text)) {
    if (const auto whole = grapheme.size() <= longest_whole_grapheme ? replacement(grapheme) : std::nullopt) {
      result += *whole;
      continue;
    }
    for (const std::string_view character : unicode::characters(grapheme)) {
      result += replacement(character).value_or(character);
    }
  }
  return result;
}

}  // namespace gesso
