#include <gesso/error.h>
#include <gesso/parts/tokenizer.h>
#include <nlohmann/json.hpp>

#include "rules.h"
#include "unicode.h"

namespace gesso::parts {
namespace {

/// Appends the ids of the added tokens in `text`, leftmost and longest first, and hands the text between them on.
void cut_out_added(const Rules& rules, bool normalised, std::string_view text, Ids& ids,
                   const std::function<void(std::string_view)>& between) {
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const AddedToken* longest = nullptr;
    for (const AddedToken& token : rules.added) {
      if (token.normalised != normalised || token.text.empty() || !text.substr(at).starts_with(token.text)) continue;
      if (longest == nullptr || token.text.size() > longest->text.size()) longest = &token;
    }
    if (longest == nullptr) {
      ++at;
      continue;
    }
    between(text.substr(start, at - start));
    ids.push_back(longest->id);
    start = at += longest->text.size();
  }
  between(text.substr(start));
}

}  // namespace

struct Tokenizer::State {
  std::filesystem::path folder;
  Rules (*read)(const std::filesystem::path&);
  std::optional<Rules> loaded;

  const Rules& rules() {
    try {
      if (!loaded) loaded = read(folder);
    } catch (const nlohmann::json::exception& error) {
      fail("The tokenizer in ", folder.string(), " is damaged (", error.what(), "). Download that folder again.");
    }
    return *loaded;
  }
};

Tokenizer Tokenizer::clip(std::filesystem::path folder) {
  return Tokenizer(std::make_shared<State>(State{.folder = std::move(folder), .read = clip_rules}));
}

Tokenizer Tokenizer::t5(std::filesystem::path folder) {
  return Tokenizer(std::make_shared<State>(State{.folder = std::move(folder), .read = t5_rules}));
}

Tokens Tokenizer::operator()(const std::string& text, int64_t length) const {
  if (!unicode::is_utf8(text)) fail("A prompt is not valid UTF-8. Check the terminal's encoding.");
  const Rules& rules = state_->rules();
  Tokens tokens;
  Ids& ids = tokens.ids;
  if (rules.start) ids.push_back(*rules.start);
  cut_out_added(rules, false, text, ids, [&](std::string_view raw) {
    cut_out_added(rules, true, rules.normalise(raw), ids, [&](std::string_view plain) { rules.split(plain, ids); });
  });
  tokens.cut = std::ssize(ids) >= length;
  if (tokens.cut) ids.resize(length - 1);
  ids.push_back(rules.end);
  ids.resize(length, rules.pad);
  return tokens;
}

}  // namespace gesso::parts
