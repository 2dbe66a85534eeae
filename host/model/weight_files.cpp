#include "model/weight_files.h"

#include <gesso/error.h>

#include <set>

#include "files/changes.h"
#include "files/gguf_header.h"
#include "files/safetensors.h"
#include "model/comfy_layers.h"
#include "model/gguf_file.h"
#include "util/json.h"

namespace gesso {
namespace {

using Wanted = std::function<bool(const std::string&)>;

std::vector<std::string> shards(const fs::path& index, const std::string& prefix, const Wanted& wanted) {
  std::set<std::string> names;
  try {
    const auto contents = parse_json<nlohmann::json>(MappedFile(index).bytes(), index.string());
    for (const auto& [tensor, file] : contents.at("weight_map").items()) {
      if (wanted(tensor)) names.insert(prefix + fs::path(file.get<std::string>()).filename().string());
    }
  } catch (const Json::exception& error) {
    fail(index.string(), " is damaged (", error.what(), "). Download it again.");
  }
  return {names.begin(), names.end()};
}

struct Variant {
  std::string name;
  std::vector<std::string> files;
};

/// The first one whose files are all `there`. A download of one variant may hold another's index without its shards.
std::optional<Variant> first_whole(const std::vector<std::string>& variants, Store& store, const std::string& prefix,
                                   const Wanted& wanted, const Wanted& there, std::string& missing_shard) {
  for (const std::string& variant : variants) {
    for (const char* stem : {"diffusion_pytorch_model", "model"}) {
      if (const std::string index = concat(prefix, stem, ".safetensors.index", variant, ".json"); there(index)) {
        const auto names = shards(store.fetch(index), prefix, wanted);
        const auto absent = std::ranges::find_if_not(names, there);
        if (absent == names.end() && !names.empty()) return Variant{variant, names};
        if (absent != names.end() && missing_shard.empty()) missing_shard = *absent;
      }
      if (const std::string name = concat(prefix, stem, variant, ".safetensors"); there(name))
        return Variant{variant, {name}};
    }
  }
  return std::nullopt;
}

/// A layer's scales may be in another shard than its weight.
FileTensors open_files(const std::vector<fs::path>& files, Metadata& metadata) {
  std::ranges::for_each(files, watch_same_file);
  if (const MappedFile first(files.at(0)); files.size() == 1 && is_gguf(first.bytes()))
    return open_gguf(first, files[0], metadata);
  TensorMap all;
  for (const fs::path& file : files) {
    const Safetensors contents(file);
    metadata.insert(contents.metadata().begin(), contents.metadata().end());
    all.insert(contents.tensors().begin(), contents.tensors().end());
  }
  return join_quantised_layers(all, metadata, files.size() == 1 ? files[0] : files[0].parent_path());
}

std::string identity_key(const std::string& name) { return "gesso.identity." + name; }

}  // namespace

WeightFiles find_weight_files(Store& store, const std::string& folder, const Wanted& wanted, const VariantWish& wish) {
  const std::string prefix = folder.empty() ? "" : folder + "/";
  const Wanted is_local = [&](const std::string& name) { return fs::exists(store.path(name)); };
  const Wanted can_be_had = [&](const std::string& name) { return store.has(name); };
  std::string missing_shard;
  const auto first = [&](const std::vector<std::string>& variants, const Wanted& there) {
    return first_whole(variants, store, prefix, wanted, there, missing_shard);
  };
  std::optional<Variant> chosen;
  if (wish.kept) chosen = first({*wish.kept}, is_local);
  if (!chosen && wish.kept) chosen = first({*wish.kept}, can_be_had);
  if (!chosen) chosen = first({"", ".bf16", ".fp16"}, is_local);
  if (!chosen) chosen = first({wish.to_download(), ".bf16", ".fp16", ""}, can_be_had);
  if (!chosen && !missing_shard.empty()) {
    fail(store.path(missing_shard).string(), " is missing, though the index beside it names it. Download it again.");
  }
  if (!chosen) {
    fail(store.path(folder).string(),
         " has no weights: expected diffusion_pytorch_model.safetensors, model.safetensors or their shards. ",
         "Download the model's .safetensors files; pickles (.bin) are not read, and a GGUF is named by its own path.");
  }
  WeightFiles found{.variant = chosen->name};
  for (const std::string& name : chosen->files) found.paths.push_back(store.fetch(name));
  return found;
}

StoredTensors read_headers(const std::vector<fs::path>& files) {
  StoredTensors found{.files = files};
  for (const auto& [name, tensor] : open_files(files, found.metadata)) found.shapes[name] = tensor.shape;
  return found;
}

void add_identity(StoredTensors& stored, const std::string& name, int64_t features) {
  stored.shapes[name] = {features, features};
  stored.metadata[identity_key(name)] = "";
}

FileTensors open_stored(const StoredTensors& stored) {
  Metadata metadata;
  const FileTensors all = open_files(stored.files, metadata);
  FileTensors found;
  for (const auto& [name, shape] : stored.shapes) {
    const auto identity = [features = shape] { return Stored{at::eye(features.at(0))}; };
    found[name] = stored.metadata.contains(identity_key(name)) && !all.contains(stored.prefix + name)
                      ? FileTensor{.shape = shape, .read = identity}
                      : all.at(stored.prefix + name);
  }
  return found;
}

}  // namespace gesso
