#pragma once

#include <nlohmann/json.hpp>

#include "bpe.h"

namespace gesso {

int64_t id_from(const nlohmann::json& value);
Vocabulary vocabulary_from(const nlohmann::json& ids_by_text);

/// A tokenizer's folder, as transformers writes it. Files of the wrong structure throw nlohmann's exceptions.
class TokenizerFiles {
 public:
  explicit TokenizerFiles(std::filesystem::path folder);

  /// tokenizer.json, or null if there is none.
  const nlohmann::json& combined() const { return combined_; }

  /// The bytes of a file that must exist when tokenizer.json does not.
  std::string read(const std::string& name) const;
  nlohmann::json parse(const std::string& name) const;

  /// From tokenizer.json or merges.txt.
  Bpe::Merges merges() const;

  /// The tokens that the files list as added.
  std::vector<AddedToken> listed_tokens() const;

  /// The id of the token that has a role such as "pad_token". It joins `added` if it is not among them yet.
  int64_t special(const std::string& role, const std::string& fallback, const Vocabulary& vocabulary,
                  std::vector<AddedToken>& added) const;

  /// A key of tokenizer_config.json.
  template <class T>
  T setting(const std::string& key, const T& fallback) const {
    return config_.value(key, fallback);
  }

 private:
  nlohmann::json json_or(const std::string& name, nlohmann::json fallback) const;

  std::filesystem::path folder_;
  nlohmann::json combined_, config_, special_;
};

}  // namespace gesso
