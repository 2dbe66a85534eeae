#pragma once

#include <string>

namespace gesso::parts {

/// "text_encoder_2" has "tokenizer_2".
inline std::string tokenizer_folder(const std::string& encoder_folder) {
  return "tokenizer" + encoder_folder.substr(std::string_view("text_encoder").size());
}

}  // namespace gesso::parts
