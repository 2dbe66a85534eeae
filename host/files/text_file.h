#pragma once

#include <string>
#include <string_view>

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

bool is_known_encoding(const std::string& encoding);

}  // namespace gesso
