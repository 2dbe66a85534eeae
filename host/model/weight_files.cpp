#include "model/weight_files.h"

#include <gesso/error.h>

#include <set>

#include "files/safetensors.h"
#include "util/json.h"

namespace gesso {
namespace {

using Wanted = std::function<bool(const std::string&)>;

std::vector<std::string> shards(const fs::path& index, const std::string& prefix, const Wanted& wanted) {
  std::set<std::string> names;
  try {
    const auto contents = nlohmann::json::parse(within_json_limits(MappedFile(index).bytes(), index.string()));
    for (const auto& [tensor, file] : contents.at("weight_map").items()) {
      if (wanted(tensor)) names.insert(prefix + fs::path(file.get<std::string>()).filename().string());
    }
  } catch (const Json::exception& error) {
    fail(index.string(), " is damaged (", error.what(), "). Download it again.");
  }
  return {names.begin(), names.end()};
}

/// The first variant whose files are all `there`. A download of one variant may hold another's index without its
/// shards.
std::vector<std::string> choose_variant(Store& store, const std::string& prefix, const Wanted& wanted,
                                        const Wanted& there, std::string& missing_shard) {
  for (const char* variant : {"", ".bf16", ".fp16"}) {
    for (const char* stem : {"diffusion_pytorch_model", "model"}) {
      if (const std::string index = concat(prefix, stem, ".safetensors.index", variant, ".json"); there(index)) {
        auto names = shards(store.fetch(index), prefix, wanted);
        const auto absent = std::ranges::find_if_not(names, there);
        if (absent == names.end()) return names;
        if (missing_shard.empty()) missing_shard = *absent;
      }
      if (const std::string name = concat(prefix, stem, variant, ".safetensors"); there(name)) return {name};
    }
  }
  return {};
}

void require_plain_or_fp8(const fs::path& file, const std::string& name, const Tensor& tensor) {
  const auto refuse = [&](const auto& format) {
    fail(file.string(), " is quantised as ", format, " (see ", name,
         "), which Gesso does not read. Use the model's fp32, fp16, bf16 or fp8 file.");
  };
  if (name.find(".quant_state") != std::string::npos || name.ends_with(".absmax")) refuse("NF4");
  if (name.ends_with(".weight_scale_2")) refuse("NVFP4");
  if ((name.ends_with(".weight_scale") || name.ends_with(".scale_weight")) && tensor.numel() != 1)
    refuse("rows or blocks with their own scales");
}

}  // namespace

std::vector<fs::path> find_weight_files(Store& store, const std::string& folder, const Wanted& wanted) {
  const std::string prefix = folder.empty() ? "" : folder + "/";
  std::string missing_shard;
  auto names = choose_variant(
      store, prefix, wanted, [&](const std::string& name) { return fs::exists(store.path(name)); }, missing_shard);
  if (names.empty())
    names =
        choose_variant(store, prefix, wanted, [&](const std::string& name) { return store.has(name); }, missing_shard);
  if (names.empty() && !missing_shard.empty()) {
    fail(store.path(missing_shard).string(), " is missing, though the index beside it names it. Download it again.");
  }
  if (names.empty()) {
    fail(store.path(folder).string(),
         " has no weights: expected diffusion_pytorch_model.safetensors, model.safetensors or their shards. ",
         "Download the model's .safetensors files; pickles (.bin) are not read.");
  }
  std::vector<fs::path> files;
  std::ranges::transform(names, std::back_inserter(files), [&](const std::string& name) { return store.fetch(name); });
  return files;
}

StoredTensors read_headers(const std::vector<fs::path>& files) {
  StoredTensors found{.files = files};
  for (const fs::path& file : files) {
    const Safetensors contents(file);
    found.metadata.insert(contents.metadata().begin(), contents.metadata().end());
    for (const auto& [name, tensor] : contents.tensors()) {
      require_plain_or_fp8(file, name, tensor);
      found.shapes[name] = tensor.sizes().vec();
    }
  }
  return found;
}

}  // namespace gesso
