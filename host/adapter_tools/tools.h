#pragma once

#include <gesso/tensor.h>

#include "config/config.h"
#include "plugins/catalog.h"
#include "util/json.h"

/// The work of `gesso adapter`. Each holds one layer at a time, and those that write return what they have to say.
namespace gesso {

class StoredModel;

struct WeightedFile {
  fs::path path;
  double weight = 1;
};

struct AdapterOutput {
  fs::path path;
  std::optional<int64_t> rank;  ///< the highest that a layer may have
  std::optional<at::ScalarType> type;
};

enum class AdapterForm : bool { kohya, diffusers };

Json adapter_info(const fs::path& file, Catalog& catalog);
std::string adapter_info_text(const Json& info);

/// `model` may be null. It is needed only where the file cannot tell its family, or its kind depends on the weights.
std::string convert_adapter(const fs::path& file, AdapterForm form, const AdapterOutput& output,
                            const StoredModel* model, Catalog& catalog);

/// The weighted sum of their updates. Resizing is merging one file. `model` may be null.
std::string merge_adapters(const std::vector<WeightedFile>& files, const AdapterOutput& output,
                           const StoredModel* model, Catalog& catalog);

/// Writes the model, in the form that it has, with that sum added to its weights.
std::string bake_adapters(const std::vector<WeightedFile>& files, const StoredModel& model, const fs::path& out,
                          Catalog& catalog);

/// Between one layer and the next: it lets go of what was read, and ends the work if the user has asked for that.
void between_layers();

/// For a result in the type in which it is written.
Tensor require_finite(const Tensor& values, const std::string& name);

}  // namespace gesso
