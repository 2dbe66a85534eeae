

#include "bpe.h"
#include "tokenizer_files.h"
#include "unicode.h"

namespace gesso {

Rules clip_rules(const std::filesystem::path& folder) {
  const TokenizerFiles files(folder);
  Vocabulary vocabulary = vocabulary_from(files.combined().is_null() ? files.parse("vocab.json")
                                                                     : files.combined().at("model").at("vocab"));

  Rules rules{.added = files.listed_tokens()};
  rules.start = files.special("bos_token", "<|startoftext|>", vocabulary, rules.added);
  rules.end = files.special("eos_token", "<|endoftext|>", vocabulary, rules.added);
  rules.pad = files.special("pad_token", "<|endoftext|>", vocabulary, rules.added);
  const int64_t unknown = files.special("unk_token", "<|endoftext|>", vocabulary, rules.added);

  rules.normalise = [](std::string_view text) { return unicode::lowercase(unicode::composed(text)); };

  // A marker that is not an added token at this point, such as one in capitals, is a unit that then falls apart.
  const std::string word = R"('(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\p{L}\p{N})" + unicode::white_space + "]+";
  rules.split = [units = unicode::Pattern(R"(<\|(?:start|end)oftext\|>|)" + word), words = unicode::Pattern(word),
                 bpe = Bpe(std::move(vocabulary), files.merges(), "</w>", unknown)](std::string_view text, Ids& ids) {
    for (const std::string_view unit : units.matches(text)) {
      for (const std::string_view piece : words.matches(unit)) bpe.encode(piece, ids);
    }
  };
  return rules;
}

}  // namespace gesso
