#pragma once

#include <string>

#include "files/paths.h"

namespace gesso {

/// A file that a person wrote, as UTF-8 with \n line ends. It may be UTF-8 or UTF-16, with or without a byte order
/// mark, and have any line ends. Another encoding, or more than 1 MiB, is an `Error`.
std::string read_text(const fs::path& file);

}  // namespace gesso
