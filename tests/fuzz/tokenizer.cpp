// An input is a letter for the kind of tokenizer, and then its folder's files with "<FILE>" after each.

#include <gesso/tokenizer.h>
#include <unistd.h>

#include <fstream>

#include "fuzz.h"

namespace fs = std::filesystem;
using gesso::Tokenizer;

void fuzz(std::string_view input) {
  if (input.empty()) return;
  const auto open = input[0] == 'c' ? Tokenizer::clip : (input[0] == 't' ? Tokenizer::t5 : Tokenizer::byte_level);
  input.remove_prefix(1);

  static const fs::path folder = fs::temp_directory_path() / gesso::concat("tokenizer-", getpid());
  fs::remove_all(folder);
  fs::create_directory(folder);
  constexpr std::string_view separator = "<FILE>";
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json",
                           "merges.txt", "spiece.model"}) {
    const std::string_view contents = input.substr(0, input.find(separator));
    if (!contents.empty()) std::ofstream(folder / name) << contents;
    input.remove_prefix(std::min(input.size(), contents.size() + separator.size()));
  }
  const Tokenizer tokenizer = open([] { return folder; });
  for (const char* text : {"", "a red cat", "It's  Caf\u00e9 e\u0301 \u732b \uff21 42!\n</s><|endoftext|>"})
    require(tokenizer(text, 8, 2).ids.size() == 16);
}
