#include "model/weight_files.h"

#include <gesso/error.h>

#include <set>

#include "util/json.h"
#include "util/text.h"

namespace gesso {
namespace {

std::vector<fs::path> shards(const fs::path& index) {
  std::set<fs::path> files;
  try {
    for (const auto& file : nlohmann::json(nlohmann::json::parse(MappedFile(index).bytes()).at("weight_map"))) {
      files.insert(index.parent_path() / fs::path(file.get<std::string>()).filename());
    }
  } catch (const Json::exception& error) {
    fail(index.string(), " is damaged (", error.what(), "). Download it again.");
  }
  return {files.begin(), files.end()};
}

}  // namespace

std::vector<fs::path> find_weight_files(const fs::path& folder) {
  std::optional<fs::path> missing_shard;
  for (const char* variant : {"", ".bf16", ".fp16"}) {
    for (const char* stem : {"diffusion_pytorch_model", "model"}) {
      // A download of one variant may hold another's index, without the shards that it names.
      if (const fs::path index = folder / concat(stem, ".safetensors.index", variant, ".json"); fs::exists(index)) {
        auto files = shards(index);
        const auto absent = std::ranges::find_if(files, [](const fs::path& file) { return !fs::exists(file); });
        if (absent == files.end()) return files;
        missing_shard = missing_shard.value_or(*absent);
      }
      if (const fs::path file = folder / concat(stem, variant, ".safetensors"); fs::exists(file)) return {file};
    }
  }
  if (missing_shard)
    fail(missing_shard->string(), " is missing, though the index beside it names it. Download it again.");
  fail(folder.string(),
       " has no weights: expected diffusion_pytorch_model.safetensors, model.safetensors or their shards. ",
       "Download the model's .safetensors files.");
}

TensorMap open_weights(const Network& network, const fs::path& folder) {
  std::map<std::string, Shape> declared;
  for (const auto& weight : network.weights) {
    for (const auto& [name, shape] : weight->stored) declared[name] = shape;
  }
  constexpr std::string_view way_out =
      "The weights do not belong to the config.json beside them. Download that folder again.";

  TensorMap found;
  std::vector<std::string> unexpected;
  for (const fs::path& file : find_weight_files(folder)) {
    const Safetensors contents(file);
    for (const auto& [stored, tensor] : contents.tensors()) {
      const auto name = network.spec.declared_name ? network.spec.declared_name(stored) : stored;
      if (!name) continue;
      const auto shape = declared.find(*name);
      if (shape == declared.end()) {
        unexpected.push_back(stored);
      } else if (tensor.sizes() != shape->second) {
        fail(file.string(), ": ", stored, " has the shape ", tensor.sizes(), ", but should have ",
             at::IntArrayRef(shape->second), ". ", way_out);
      } else if (!tensor.is_floating_point() || tensor.element_size() == 1) {
        fail(file.string(), ": ", stored, " is quantised (", tensor.scalar_type(),
             "). Use the model's fp32, fp16 or bf16 weights.");
      } else {
        found.emplace(*name, tensor);
      }
    }
  }

  std::vector<std::string> missing;
  for (const auto& [name, shape] : declared) {
    if (!found.contains(name)) missing.push_back(name);
  }
  const auto report = [](const std::vector<std::string>& names, std::string_view what) {
    return names.empty() ? "" : concat(counted(std::ssize(names), what), " (", join_some(names, 3), "). ");
  };
  if (!missing.empty() || !unexpected.empty()) {
    fail(folder.string(), ": ", report(missing, "missing tensor"), report(unexpected, "unexpected tensor"), way_out);
  }
  return found;
}

}  // namespace gesso
