#pragma once

#include <string>

#include "files/paths.h"

namespace gesso {

/// A PNG of the whole image, upright and on white, and scaled down if a side is longer than `side`.
std::string preview_png(const fs::path& file, int64_t side);

}  // namespace gesso
