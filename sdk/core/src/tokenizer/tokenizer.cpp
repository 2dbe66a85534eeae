#include <gesso/error.h>
#include <gesso/tokenizer.h>
#include <nlohmann/json.hpp>

#include "rules.h"
#include "unicode.h"

namespace gesso {
namespace {

/// One of the files' added tokens, or a word that was taught.
struct Word {
  std::string text;
  Ids ids;
  bool normalised = false;
};

/// Appends the ids of the added tokens in `text`, leftmost and longest first, and hands the text between them on.
void cut_out_added(const std::vector<Word>& words, bool normalised, std::string_view text, Ids& ids,
                   const std::function<void(std::string_view)>& between) {
  size_t start = 0;
  for (size_t at = 0; at < text.size();) {
    const Word* longest = nullptr;
    for (const Word& word : words) {
      if (word.normalised != normalised || word.text.empty() || !text.substr(at).starts_with(word.text)) continue;
      if (longest == nullptr || word.text.size() > longest->text.size()) longest = &word;
    }
    if (longest == nullptr) {
      ++at;
      continue;
    }
    between(text.substr(start, at - start));
    ids.insert(ids.end(), longest->ids.begin(), longest->ids.end());
    start = at += longest->text.size();
  }
  between(text.substr(start));
}

}  // namespace

struct Tokenizer::State {
  Folder find;
  Rules (*read)(const std::filesystem::path&);
  bool lowercases = false, pads_left = false;
  std::optional<Rules> loaded;
  std::vector<Word> taught, words;  ///< the second are all of them, once the files are read

  const Rules& rules() {
    if (loaded) return *loaded;
    const std::filesystem::path folder = find();
    const auto damaged = [&](const std::exception& error) {
      return Error(concat("The tokenizer in ", folder.string(), " is damaged (", error.what(),
                          "). Download that folder again."));
    };
    try {
      return loaded.emplace(read(folder));
    } catch (const nlohmann::json::exception& error) {
      throw damaged(error);
    } catch (const std::invalid_argument& error) {
      throw damaged(error);
    }
  }

  Ids bare(const std::string& text) {
    if (!unicode::is_utf8(text)) fail("A prompt is not valid UTF-8. Check the terminal's encoding.");
    const Rules& own = rules();
    if (words.size() != taught.size() + own.added.size()) {
      words = taught;
      for (Word& word : words) word.text = own.normalise(lowercases ? unicode::lowercase(word.text) : word.text);
      for (const AddedToken& token : own.added) words.push_back({token.text, {token.id}, token.normalised});
    }
    Ids all;
    cut_out_added(words, false, lowercases ? unicode::lowercase(text) : text, all, [&](std::string_view raw) {
      cut_out_added(words, true, own.normalise(raw), all, [&](std::string_view plain) { own.split(plain, all); });
    });
    return all;
  }

  /// Each has its own start and end token, and none is padded.
  std::vector<Ids> chunks(const std::string& text, int64_t length, int64_t count, bool& cut) {
    const Ids all = bare(text);
    const Rules& own = rules();
    const int64_t room = length - (own.start ? 1 : 0) - (own.end ? 1 : 0);
    cut = std::ssize(all) > count * room;
    const auto at = [&](int64_t index) { return all.begin() + std::min(index * room, std::ssize(all)); };
    std::vector<Ids> made;
    for (int64_t chunk = 0; chunk < count; ++chunk) {
      Ids& ids = made.emplace_back(at(chunk), at(chunk + 1));
      if (own.start) ids.insert(ids.begin(), *own.start);
      if (own.end) ids.push_back(*own.end);
    }
    return made;
  }
};

Tokenizer Tokenizer::clip(Folder folder) {
  return Tokenizer(std::make_shared<State>(State{.find = std::move(folder), .read = clip_rules}));
}

Tokenizer Tokenizer::t5(Folder folder) {
  return Tokenizer(std::make_shared<State>(State{.find = std::move(folder), .read = t5_rules}));
}

Tokenizer Tokenizer::byte_level(Folder folder) {
  return Tokenizer(std::make_shared<State>(State{.find = std::move(folder), .read = byte_level_rules}));
}

Tokenizer Tokenizer::lowercasing() const {
  auto state = std::make_shared<State>(*state_);
  state->lowercases = true;
  return Tokenizer(std::move(state));
}

Tokenizer Tokenizer::padding_left() const {
  auto state = std::make_shared<State>(*state_);
  state->pads_left = true;
  return Tokenizer(std::move(state));
}

Tokens Tokenizer::operator()(const std::string& text, int64_t length, int64_t chunks) const {
  Tokens tokens;
  for (Ids& ids : state_->chunks(text, length, chunks, tokens.cut)) {
    const Rules& rules = state_->rules();
    ids.insert(rules.pads_left.value_or(state_->pads_left) ? ids.begin() : ids.end(), length - ids.size(), rules.pad);
    tokens.ids.insert(tokens.ids.end(), ids.begin(), ids.end());
  }
  return tokens;
}

Tokens Tokenizer::unpadded(const std::string& text, int64_t length) const {
  Tokens tokens;
  tokens.ids = state_->chunks(text, length, 1, tokens.cut)[0];
  return tokens;
}

void Tokenizer::add_word(const std::string& word, const std::vector<int64_t>& ids) const {
  state_->taught.push_back({.text = word, .ids = ids, .normalised = true});
}

std::vector<int64_t> Tokenizer::bare_ids(const std::string& text) const { return state_->bare(text); }

int64_t Tokenizer::pad() const { return state_->rules().pad; }

}  // namespace gesso
