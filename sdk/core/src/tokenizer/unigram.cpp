#include "unigram.h"

#include <algorithm>

#include "unicode.h"

namespace gesso {

Unigram::Unigram(std::vector<ScoredPiece> pieces, int64_t unknown) : pieces_(std::move(pieces)), unknown_(unknown) {
  constexpr double unknown_penalty = 10;
  for (int64_t id = 0; id < std::ssize(pieces_); ++id) {
    vocabulary_[pieces_[id].text] = id;
    longest_ = std::max(longest_, pieces_[id].text.size());
    unknown_score_ = std::min(unknown_score_, pieces_[id].score - unknown_penalty);
  }
}

// Runs of one character have many cuts with the same score, so the order of the sums and their width (double) decide.
void Unigram::encode(std::string_view word, Ids& ids) const {
  struct Best {
    double score = 0;
    size_t from = std::string_view::npos;
    int64_t id = 0;
  };
  std::vector<Best> ending_at(word.size() + 1);
  size_t from = 0;
  const auto offer = [&](size_t length, int64_t id, double score) {
    const Best candidate{.score = score + ending_at[from].score, .from = from, .id = id};
    Best& best = ending_at[from + length];
    if (best.from == std::string_view::npos || candidate.score > best.score) best = candidate;
  };
  for (const std::string_view character : unicode::characters(word)) {
    for (size_t length = character.size(); length <= std::min(longest_, word.size() - from); ++length) {
      const auto entry = vocabulary_.find(std::string(word.substr(from, length)));
      if (entry != vocabulary_.end()) offer(length, entry->second, pieces_[entry->second].score);
    }
    if (!vocabulary_.contains(std::string(character))) offer(character.size(), unknown_, unknown_score_);
    from += character.size();
  }

  Ids backwards;
  for (size_t end = word.size(); end > 0; end = ending_at[end].from) {
    const int64_t id = ending_at[end].id;
    if (id != unknown_ || backwards.empty() || backwards.back() != unknown_) backwards.push_back(id);
  }
  ids.insert(ids.end(), backwards.rbegin(), backwards.rend());
}

}  // namespace gesso
