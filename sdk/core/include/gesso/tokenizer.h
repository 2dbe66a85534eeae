#pragma once

#include <gesso/api.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace gesso {

struct Tokens {
  std::vector<int64_t> ids;  ///< cut and padded to the encoder's length
  bool cut = false;          ///< whether text was lost
};

/// A handle that gives the ids that transformers 5 gives. It reads its folder on first use, so a plan needs no
/// tokenizer data. Any thread may use it, one at a time.
class GESSO_API Tokenizer {
 public:
  /// It is kept, and called at most once with success. `ModelFiles::tokenizer` gives one.
  using Folder = std::function<std::filesystem::path()>;

  /// From tokenizer.json, or vocab.json and merges.txt.
  static Tokenizer clip(Folder folder);
  /// From tokenizer.json or spiece.model.
  static Tokenizer t5(Folder folder);
  /// Qwen's and Mistral's kind, from tokenizer.json. It adds no start or end token.
  static Tokenizer byte_level(Folder folder);

  /// A tokenizer of its own that first makes each text lower case.
  Tokenizer lowercasing() const;
  /// One of its own that pads on the left, unless its files name a side. Since SDK 1.1.
  Tokenizer padding_left() const;

  /// UTF-8 text as `chunks` runs of exactly `length` ids, each with its own start and end token and its own padding.
  Tokens operator()(const std::string& text, int64_t length, int64_t chunks = 1) const;

  /// At most `length` ids, without padding. Since SDK 1.1.
  Tokens unpadded(const std::string& text, int64_t length) const;

  int64_t pad() const;

  /// From now on `word` gives these ids, in any letter case if the tokenizer ignores that. Since SDK 1.1.
  void add_word(const std::string& word, const std::vector<int64_t>& ids) const;
  /// Without a start or an end token. Since SDK 1.1.
  std::vector<int64_t> bare_ids(const std::string& text) const;

 private:
  struct State;
  explicit Tokenizer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace gesso
