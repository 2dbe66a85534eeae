#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "files/paths.h"

namespace gesso {

struct TextRules {
  int64_t most_mebibytes = 1;
  std::string encoding;  ///< of text that is neither UTF-8 nor UTF-16, as iconv names it
  std::string advice = "Save it as UTF-8.";
};

/// What a person wrote, as UTF-8 with \n line ends. It may be UTF-8 or UTF-16, with or without a byte order mark, and
/// have any line ends. An `Error` starts with `name`, and gives the offset of the first byte that does not decode.
std::string decode_text(std::string_view bytes, const std::string& name, const TextRules& rules = {});

std::string read_text(const fs::path& file, const TextRules& rules = {});

/// New text for a part of what `decode_text` gives.
struct Splice {
  size_t start = 0, end = 0;
  std::string text;
};

/// The bytes with these changes, which are in order. They keep their line ends, their mark and their encoding, or
/// become UTF-8 if the new text could not be read back from that.
std::string splice_text(std::string_view bytes, const std::string& name, const TextRules& rules,
                        const std::vector<Splice>& splices);

bool is_known_encoding(const std::string& encoding);

}  // namespace gesso
