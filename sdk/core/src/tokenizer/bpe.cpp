#include "bpe.h"

#include <algorithm>
#include <limits>

#include "unicode.h"

namespace gesso {

Bpe::Bpe(Vocabulary vocabulary, const Merges& merges, std::string word_end, int64_t unknown)
    : vocabulary_(std::move(vocabulary)), word_end_(std::move(word_end)), unknown_(unknown) {
  for (size_t rank = 0; rank < merges.size(); ++rank) ranks_[merges[rank].first + ' ' + merges[rank].second] = rank;
  // A byte that prints in Latin-1 stands for itself. The others take the code points from 256 on, in order.
  int32_t spare = 256;
  for (int32_t byte = 0; byte < 256; ++byte) {
    const bool prints = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    byte_symbols_[byte] = unicode::encode(prints ? byte : spare++);
  }
}

void Bpe::encode(std::string_view word, Ids& ids, bool whole_first) const {
  if (word.empty()) return;
  std::vector<std::string> symbols;
  for (const char byte : word) symbols.push_back(byte_symbols_[static_cast<uint8_t>(byte)]);
  symbols.back() += word_end_;
  if (whole_first) {
    std::string whole;
    for (const std::string& symbol : symbols) whole += symbol;
    if (vocabulary_.contains(whole)) symbols = {whole};
  }

  constexpr size_t never = std::numeric_limits<size_t>::max();
  const auto rank_with_next = [&](size_t i) {
    if (i + 1 == symbols.size()) return never;
    const auto entry = ranks_.find(symbols[i] + ' ' + symbols[i + 1]);
    return entry == ranks_.end() ? never : entry->second;
  };
  std::vector<size_t> ranks(symbols.size());
  for (size_t i = 0; i < ranks.size(); ++i) ranks[i] = rank_with_next(i);

  for (auto best = std::ranges::min_element(ranks); *best != never; best = std::ranges::min_element(ranks)) {
    const auto i = best - ranks.begin();
    symbols[i] += symbols[i + 1];
    symbols.erase(symbols.begin() + i + 1);
    ranks.erase(best + 1);
    ranks[i] = rank_with_next(i);
    if (i > 0) ranks[i - 1] = rank_with_next(i - 1);
  }
  for (const std::string& symbol : symbols) {
    const auto entry = vocabulary_.find(symbol);
    ids.push_back(entry == vocabulary_.end() ? unknown_ : entry->second);
  }
}

}  // namespace gesso
