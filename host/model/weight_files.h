#pragma once

#include <gesso/model_files.h>

#include "files/store.h"

/// Finding weight files, and reading their headers.
namespace gesso {

/// The safetensors files in one folder of a diffusers model: one file, or the shards that an index names. Of those,
/// only the ones with a `wanted` tensor are fetched. Files that are already local win over other variants.
std::vector<fs::path> find_weight_files(Store& store, const std::string& folder,
                                        const std::function<bool(const std::string&)>& wanted);

/// Pickles, GGUF and quantised formats other than fp8 with one scale a tensor are refused by name.
StoredTensors read_headers(const std::vector<fs::path>& files);

}  // namespace gesso
