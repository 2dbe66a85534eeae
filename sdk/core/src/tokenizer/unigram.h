#pragma once

#include "rules.h"

namespace gesso {

struct ScoredPiece {
  std::string text;
  double score = 0;
};

/// Cuts a word into the pieces with the highest total score. A piece's id is its index.
class Unigram {
 public:
  Unigram(std::vector<ScoredPiece> pieces, int64_t unknown);

  const Vocabulary& vocabulary() const { return vocabulary_; }
  void encode(std::string_view word, Ids& ids) const;

 private:
  std::vector<ScoredPiece> pieces_;
  Vocabulary vocabulary_;
  size_t longest_ = 0;
  int64_t unknown_;
  double unknown_score_ = 0;
};

}  // namespace gesso
