#pragma once

#include <string_view>

#include "files/paths.h"

namespace gesso {

/// A tokenizer folder, in the user's cache, for Mistral's tekken.json. An `Error` starts with `name`.
fs::path tekken_folder(std::string_view contents, const std::string& name);

}  // namespace gesso
