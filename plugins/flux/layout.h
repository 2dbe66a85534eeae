#pragma once

#include <string>

namespace flux {

/// From a linear layer's path in diffusers to its path in Black Forest Labs' files. Empty for the final modulation,
/// whose halves are in another order there.
std::string original_path(const std::string& path);

}  // namespace flux
