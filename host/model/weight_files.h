#pragma once

#include <gesso/runtime/network.h>

#include "files/safetensors.h"

namespace gesso {

/// The safetensors files in one folder of a diffusers model: one file, or the shards that an index names.
std::vector<fs::path> find_weight_files(const fs::path& folder);

/// Views of the network's tensors in that folder, by their declared names. A tensor that is missing, unexpected, or of
/// another shape is an `Error`. Only headers are read.
TensorMap open_weights(const Network& network, const fs::path& folder);

}  // namespace gesso
