#pragma once

#include <gesso/model_files.h>

#include "files/store.h"
#include "model/file_tensor.h"

/// Finding weight files, and reading their headers.
namespace gesso {

/// A diffusers folder may have its weights in several variants: "", ".bf16" and ".fp16".
struct VariantWish {
  std::optional<std::string> kept;  ///< taken wherever it can be had; otherwise files that are already local win
  std::function<std::string()> to_download = [] { return ""; };  ///< the first choice if none is local
};

struct WeightFiles {
  std::vector<fs::path> paths;
  std::string variant;
};

/// The safetensors files in one folder of a diffusers model: one file, or the shards that an index names. Of those,
/// only the ones with a `wanted` tensor are fetched.
WeightFiles find_weight_files(Store& store, const std::string& folder,
                              const std::function<bool(const std::string&)>& wanted, const VariantWish& wish = {});

/// Of safetensors files, or of a GGUF. Pickles, and quantised formats that Gesso cannot decode, are refused by name.
StoredTensors read_headers(const std::vector<fs::path>& files);

/// Adds a matrix that no file has.
void add_identity(StoredTensors& stored, const std::string& name, int64_t features);

/// The tensors that `stored` lists, under its names.
FileTensors open_stored(const StoredTensors& stored);

}  // namespace gesso
