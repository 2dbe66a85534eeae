#pragma once

#include <array>

#include "rules.h"

namespace gesso {

/// Byte-level byte-pair encoding.
class Bpe {
 public:
  using Merges = std::vector<std::pair<std::string, std::string>>;

  /// `merges` has the first to apply first. `word_end` is appended to a word's last byte.
  Bpe(Vocabulary vocabulary, const Merges& merges, std::string word_end, int64_t unknown);

  /// With `whole_first`, a word that is in the vocabulary is taken as it is, whatever the merges would make of it.
  void encode(std::string_view word, Ids& ids, bool whole_first = false) const;

 private:
  Vocabulary vocabulary_;
  std::unordered_map<std::string, size_t> ranks_;  ///< by the two symbols with a space between them
  std::array<std::string, 256> byte_symbols_;
  std::string word_end_;
  int64_t unknown_;
};

}  // namespace gesso
