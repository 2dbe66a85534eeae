#pragma once

#include <gesso/tokens.h>

#include <filesystem>
#include <memory>
#include <string>

namespace gesso::parts {

/// Gives the ids that transformers 5 gives. It reads its folder on first use, so a plan needs no tokenizer data.
class Tokenizer {
 public:
  /// From tokenizer.json, or vocab.json and merges.txt.
  static Tokenizer clip(std::filesystem::path folder);
  /// From tokenizer.json or spiece.model.
  static Tokenizer t5(std::filesystem::path folder);

  /// UTF-8 text as exactly `length` ids, start and end tokens included.
  Tokens operator()(const std::string& text, int64_t length) const;

 private:
  struct State;
  explicit Tokenizer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace gesso::parts
