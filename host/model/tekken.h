#pragma once

#include <optional>
#include <string_view>

#include "files/gguf_header.h"
#include "files/paths.h"

namespace gesso {

/// A tokenizer folder, in the user's cache, for Mistral's tekken.json. An `Error` starts with `name`.
fs::path tekken_folder(std::string_view contents, const std::string& name);
/// The same, if the GGUF lists that tokenizer's vocabulary.
std::optional<fs::path> tekken_folder(const GgufHeader& header, const std::string& name);

}  // namespace gesso
