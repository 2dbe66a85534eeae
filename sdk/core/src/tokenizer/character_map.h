#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gesso {

/// SentencePiece's precompiled normalisation table, applied as transformers applies it: a grapheme at a time.
class CharacterMap {
 public:
  /// An empty table changes nothing.
  explicit CharacterMap(std::string_view table);

  std::string operator()(std::string_view text) const;

 private:
  /// What the table has for the shortest prefix of `key` that it knows.
  std::optional<std::string_view> replacement(std::string_view key) const;

  std::vector<uint32_t> trie_;  ///< a double array
  std::string replacements_;    ///< each ends in a zero byte
};

}  // namespace gesso
