#include <gesso/error.h>

#include "tokenizer_files.h"
#include "unicode.h"

namespace gesso {
namespace {

using nlohmann::json;

/// What tokenizer.json would say in a folder of Qwen's that has only vocab.json and merges.txt, as Qwen-Image's has.
json as_qwens(const TokenizerFiles& files) {
  const json pattern{{"Regex", R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
                               R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"}};
  return {{"model", {{"vocab", files.parse("vocab.json")}}},
          {"normalizer", {{"type", "NFC"}}},
          {"pre_tokenizer", {{"pretokenizers", json::array({{{"pattern", pattern}}})}}}};
}

/// The file's own pattern. Its \s is Unicode's White_Space, which PCRE2's is but for one character.
std::string split_pattern(const json& file) {
  const std::string pattern = file.at("pre_tokenizer").at("pretokenizers").at(0).at("pattern").at("Regex");
  std::string result;
  bool in_class = false;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string unit = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    i += unit.size() - 1;
    in_class = unit == "[" || (in_class && unit != "]");
    if (unit == "\\s") {
      result += in_class ? unicode::white_space : concat("[", unicode::white_space, "]");
    } else {
      result += unit == "\\S" && !in_class ? concat("[^", unicode::white_space, "]") : unit;
    }
  }
  return result;
}

/// In transformers' order: the config, tokenizer.json, and the class's own default.
std::optional<bool> pads_left(const TokenizerFiles& files, const json& file) {
  if (const auto side = files.setting<std::string>("padding_side", ""); !side.empty()) return side == "left";
  if (const json padding = file.value("padding", json()); padding.is_object()) return padding.at("direction") == "Left";
  if (files.setting<std::string>("tokenizer_class", "").starts_with("LlamaTokenizer")) return true;
  return std::nullopt;
}

}  // namespace

Rules byte_level_rules(const std::filesystem::path& folder) {
  const TokenizerFiles files(folder);
  const bool is_qwens = files.setting<std::string>("tokenizer_class", "").starts_with("Qwen2");
  const json implied = files.combined().is_null() && is_qwens ? as_qwens(files) : json();
  const json& file = implied.is_null() ? files.combined() : implied;
  if (file.is_null()) fail((folder / "tokenizer.json").string(), " is missing. Download that folder again.");
  Vocabulary vocabulary = vocabulary_from(file.at("model").at("vocab"));

  Rules rules{.added = files.listed_tokens(), .pads_left = pads_left(files, file)};
  rules.pad = files.special("pad_token", "<pad>", vocabulary, rules.added);
  rules.normalise = [composes = !file.at("normalizer").is_null()](std::string_view text) {
    return composes ? unicode::composed(text) : std::string(text);
  };
  rules.split = [words = unicode::Pattern(split_pattern(file)),
                 bpe = Bpe(std::move(vocabulary), files.merges(), "", rules.pad),
                 whole_first = file["model"].value("ignore_merges", false)](std::string_view text, Ids& ids) {
    const char* done = text.data();
    for (const std::string_view word : words.matches(text)) {
      bpe.encode({done, word.data()}, ids, whole_first);  // what lies between matches is a word too
      bpe.encode(word, ids, whole_first);
      done = word.data() + word.size();
    }
    bpe.encode({done, text.data() + text.size()}, ids, whole_first);
  };
  return rules;
}

}  // namespace gesso
