#include "tokenizer_files.h"

#include <gesso/error.h>
#include <gesso/runtime/parse_json.h>

#include <algorithm>

namespace gesso {

using nlohmann::json;

int64_t id_from(const json& value) {
  constexpr uint64_t largest = 1 << 24;
  if (!value.is_number_unsigned() || value.get<uint64_t>() > largest)
    fail("A tokenizer has an id that is not a whole number up to ", largest, ". Download its folder again.");
  return value;
}

Vocabulary vocabulary_from(const json& ids_by_text) {
  Vocabulary vocabulary;
  for (const auto& [text, id] : ids_by_text.get_ref<const json::object_t&>()) vocabulary[text] = id_from(id);
  return vocabulary;
}

TokenizerFiles::TokenizerFiles(std::filesystem::path folder)
    : folder_(std::move(folder)),
      combined_(json_or("tokenizer.json", nullptr)),
      config_(json_or("tokenizer_config.json", json::object())),
      special_(json_or("special_tokens_map.json", json::object())) {}

json TokenizerFiles::json_or(const std::string& name, json fallback) const {
  return std::filesystem::exists(folder_ / name) ? parse(name) : std::move(fallback);
}

json TokenizerFiles::parse(const std::string& name) const {
  return parse_json<json>(read(name), (folder_ / name).string());
}

std::string TokenizerFiles::read(const std::string& name) const {
  if (!std::filesystem::exists(folder_ / name)) {
    fail("Cannot read ", (folder_ / name).string(), ", and there is no usable tokenizer.json beside it. ",
         "Download that folder again.");
  }
  return read_model_file(folder_ / name);
}

Bpe::Merges TokenizerFiles::merges() const {
  Bpe::Merges merges;
  const auto add_line = [&](const std::string& line) {
    std::istringstream words(line);
    std::pair<std::string, std::string> pair;
    if (!line.starts_with("#version") && words >> pair.first >> pair.second) merges.push_back(std::move(pair));
  };
  if (combined().is_null()) {
    std::istringstream lines(read("merges.txt"));
    for (std::string line; std::getline(lines, line);) add_line(line);
    return merges;
  }
  for (const auto& merge : combined().at("model").at("merges")) {
    if (merge.is_string()) {
      add_line(merge);
    } else {
      merges.emplace_back(merge.at(0), merge.at(1));
    }
  }
  return merges;
}

std::vector<AddedToken> TokenizerFiles::listed_tokens() const {
  std::vector<AddedToken> tokens;
  const auto add = [&](const json& token, int64_t id) {
    if (std::ranges::find(tokens, id, &AddedToken::id) != tokens.end()) return;
    tokens.push_back({.text = token.at("content"), .id = id, .normalised = token.value("normalized", false)});
  };
  const json by_id = config_.value("added_tokens_decoder", json::object());
  for (const auto& [id, token] : by_id.items()) add(token, id_from(parse_json<json>(id, folder_.string())));
  if (combined_.contains("added_tokens")) {
    for (const json& token : combined_["added_tokens"]) add(token, id_from(token.at("id")));
  }
  return tokens;
}

int64_t TokenizerFiles::special(const std::string& role, const std::string& fallback, const Vocabulary& vocabulary,
                                std::vector<AddedToken>& added) const {
  // transformers reads special_tokens_map.json only for folders from before added_tokens_decoder.
  const bool from_map = !config_.contains("added_tokens_decoder") && special_.contains(role);
  const json token = from_map ? special_[role] : config_.value(role, json(fallback));
  const std::string text = token.is_object() ? token.at("content") : token;
  if (const auto listed = std::ranges::find(added, text, &AddedToken::text); listed != added.end()) return listed->id;

  const auto entry = vocabulary.find(text);
  if (entry == vocabulary.end()) {
    fail("The tokenizer in ", folder_.string(), " has no id for its ", role, " \"", text,
         "\". Download that folder again.");
  }
  added.push_back(
      {.text = text, .id = entry->second, .normalised = token.is_object() && token.value("normalized", false)});
  return entry->second;
}

}  // namespace gesso
