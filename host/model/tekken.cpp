// A tekken file ranks byte strings, as tiktoken's do. tokenizer.json needs them as a vocabulary with merges.

#include "model/tekken.h"

#include <gesso/error.h>
#include <gesso/runtime/base64.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "files/atomic_write.h"
#include "files/digest.h"
#include "util/json.h"

namespace gesso {
namespace {

using nlohmann::json;

constexpr size_t longest_token = 1024, most_special = 1 << 16;
constexpr const char* usual_pattern = R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
                                      R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
                                      R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

struct Vocabulary {
  std::vector<std::string> special;
  std::vector<std::string> tokens;  ///< spelled, in the order of their ranks
  std::string pattern = usual_pattern;
};

/// A byte-level vocabulary spells each byte that does not print as a letter from U+0100 on.
std::string spelled(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    const int code = byte <= ' ' ? 256 + byte : (byte >= 127 && byte <= 160 ? 162 + byte : (byte == 173 ? 323 : byte));
    std::array<utf8proc_uint8_t, 4> letter{};
    text.append(letter.begin(), letter.begin() + utf8proc_encode_char(code, letter.data()));
  }
  return text;
}

std::vector<std::string> special_tokens(const json& file) {
  const json& listed = file.at("special_tokens");
  const size_t count = file.at("config").value("default_num_special_tokens", listed.size());
  std::vector<std::string> tokens;
  while (tokens.size() < std::min(count, most_special)) tokens.push_back(concat("<SPECIAL_", tokens.size(), ">"));
  for (const json& token : listed) tokens.at(token.at("rank")) = token.at("token_str");
  return tokens;
}

Vocabulary from_tekken(const json& file) {
  Vocabulary found{.special = special_tokens(file), .pattern = file.at("config").value("pattern", usual_pattern)};
  const size_t size = file.at("config").at("default_vocab_size");
  for (const json& token : file.at("vocab")) {
    if (found.special.size() + found.tokens.size() >= size) break;
    found.tokens.push_back(spelled(from_base64(token.at("token_bytes"))));
  }
  return found;
}

Vocabulary from_gguf(const GgufHeader& header) {
  constexpr int64_t ordinary = 1;
  Vocabulary found;
  for (size_t id = 0; id < header.tokens.size(); ++id) {
    const bool is_special = found.tokens.empty() && header.token_types.at(id) != ordinary;
    (is_special ? found.special : found.tokens).emplace_back(header.tokens[id]);
  }
  return found;
}

/// Every way to make a token of two others, in the order of the tokens, and then of their parts.
json merges_of(const std::vector<std::string>& tokens) {
  std::unordered_map<std::string_view, size_t> ranks;
  for (size_t rank = 0; rank < tokens.size(); ++rank) ranks[tokens[rank]] = rank;
  json merges = json::array();
  for (const std::string_view token : tokens) {
    std::vector<std::pair<size_t, size_t>> pairs;
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (ranks.contains(token.substr(0, cut)) && ranks.contains(token.substr(cut)))
        pairs.emplace_back(ranks.at(token.substr(0, cut)), ranks.at(token.substr(cut)));
    }
    std::ranges::sort(pairs);
    for (const auto& [left, right] : pairs) merges.push_back(tokens[left] + " " + tokens[right]);
  }
  return merges;
}

json converted(const Vocabulary& source) {
  json vocabulary;
  json added = json::array();
  for (const std::string& token : source.special) {
    vocabulary[token] = added.size();
    added.push_back({{"id", added.size()},
                     {"content", token},
                     {"special", true},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  for (size_t id = added.size(); const std::string& token : source.tokens) {
    if (token.empty() || token.size() > longest_token) throw std::invalid_argument("a token is empty, or too long");
    vocabulary.emplace(token, id++);
  }
  const json bytes{{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", true}, {"use_regex", false}};
  const json words{
      {"type", "Split"}, {"pattern", {{"Regex", source.pattern}}}, {"behavior", "Isolated"}, {"invert", false}};
  return {{"version", "1.0"},
          {"added_tokens", added},
          {"normalizer", nullptr},
          {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", {words, bytes}}}},
          {"decoder", bytes},
          {"model",
           {{"type", "BPE"}, {"ignore_merges", true}, {"vocab", vocabulary}, {"merges", merges_of(source.tokens)}}}};
}

fs::path cached_folder(const std::string& key, const std::string& name, const std::function<Vocabulary()>& read) {
  fs::path folder = user_cache_folder() / "tokenizers" / key;
  if (fs::exists(folder / "tokenizer.json")) return folder;
  const auto damaged = [&](const std::exception& error) {
    fail(name, " has a damaged tokenizer (", error.what(), "). Download it again, or set model.tokenizers.");
  };
  std::string text;
  try {
    text = converted(read()).dump();
  } catch (const json::exception& error) {
    damaged(error);
  } catch (const std::logic_error& error) {
    damaged(error);
  }
  write_file(folder / "tokenizer_config.json",
             R"({"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "padding_side": "left"})");
  write_file(folder / "tokenizer.json", text);
  return folder;
}

}  // namespace

fs::path tekken_folder(std::string_view contents, const std::string& name) {
  return cached_folder(digest(contents), name, [&] { return from_tekken(parse_json<json>(contents, name)); });
}

std::optional<fs::path> tekken_folder(const GgufHeader& header, const std::string& name) {
  const auto kind = header.texts.find("tokenizer.ggml.pre");
  if (kind == header.texts.end() || kind->second != "tekken" || header.tokens.empty()) return std::nullopt;
  Digest key;
  for (const std::string_view token : header.tokens) key.add(concat(token.size(), " ", token));
  for (const int64_t type : header.token_types) key.add(concat(type));
  return cached_folder(key.hex(), name, [&] { return from_gguf(header); });
}

}  // namespace gesso
