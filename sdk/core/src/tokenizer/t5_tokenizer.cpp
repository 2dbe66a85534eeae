#include <gesso/error.h>
#include <gesso/runtime/base64.h>

#include <algorithm>

#include "character_map.h"
#include "spiece_file.h"
#include "tokenizer_files.h"
#include "unicode.h"

namespace gesso {
namespace {

using nlohmann::json;

constexpr int64_t unknown_id = 2;
const std::string word_start = "\u2581";

SpieceModel from_combined(const json& file) {
  SpieceModel model;
  for (const json& entry : file.at("model").at("vocab"))
    model.pieces.push_back({.text = entry.at(0), .score = entry.at(1)});
  const json& normaliser = file.at("normalizer");
  for (const json& step : normaliser.contains("normalizers") ? normaliser["normalizers"] : json::array({normaliser})) {
    if (step.contains("precompiled_charsmap")) model.character_map = from_base64(step["precompiled_charsmap"]);
  }
  return model;
}

/// transformers appends the sentinels, the highest number first, and treats them as added tokens.
SpieceModel from_spiece(const TokenizerFiles& files, const std::filesystem::path& folder,
                        std::vector<AddedToken>& added) {
  auto model = parse_spiece(files.read("spiece.model"));
  if (!model) fail((folder / "spiece.model").string(), " is damaged. Download it again.");
  constexpr int64_t most_sentinels = 10000;
  for (int64_t i = std::min(id_from(files.setting("extra_ids", json(100U))), most_sentinels); i-- > 0;) {
    added.push_back({.text = concat("<extra_id_", i, ">"), .id = std::ssize(model->pieces)});
    model->pieces.push_back({.text = added.back().text});
  }
  return std::move(*model);
}

}  // namespace

Rules t5_rules(const std::filesystem::path& folder) {
  const TokenizerFiles files(folder);
  Rules rules{.added = files.listed_tokens()};
  SpieceModel model =
      files.combined().is_null() ? from_spiece(files, folder, rules.added) : from_combined(files.combined());
  Unigram unigram(std::move(model.pieces), unknown_id);

  rules.end = files.special("eos_token", "</s>", unigram.vocabulary(), rules.added);
  rules.pad = files.special("pad_token", "<pad>", unigram.vocabulary(), rules.added);
  files.special("unk_token", "<unk>", unigram.vocabulary(), rules.added);
  rules.normalise = CharacterMap(model.character_map);

  // A word start in the text itself also begins a word.
  const std::string letter = "[^" + word_start + unicode::white_space + "]";
  rules.split = [words = unicode::Pattern(word_start + letter + "*|" + letter + "+"), unigram = std::move(unigram)](
                    std::string_view text, Ids& ids) {
    for (const std::string_view word : words.matches(text)) {
      unigram.encode(concat(word.starts_with(word_start) ? "" : word_start, word), ids);
    }
  };
  return rules;
}

}  // namespace gesso
