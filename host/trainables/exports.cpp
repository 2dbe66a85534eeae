#include "trainables/exports.h"

#include "trainables/adapter.h"
#include "trainables/adapter_keys.h"
#include "trainables/model_export.h"

namespace gesso {
namespace {

/// On the original layout's matrices.
void write_kohya_form(const fs::path& path, const OpenedModel& opened, at::ScalarType type, const Metadata& metadata) {
  TensorMap tensors;
  for_each_adapter(opened, [&](const Network& network, const LinearSite& layer, const AttachedAdapter& adapter) {
    for (const auto& [part, own] : adapter.to_kohya()) {
      for (const auto& [suffix, tensor] : own) tensors[concat(kohya_key(network, layer, part), ".", suffix)] = tensor;
    }
  });
  for (const auto& network : opened.networks())
    tensors.insert(network->offset_sources.begin(), network->offset_sources.end());
  write_safetensors(path, lazily(tensors, type), metadata);
}

std::string diffusers_key(const Network& network, const std::string& path) {
  if (network.adapter_paths == AdapterPaths::original) return "diffusion_model." + original_path(network, path);
  const std::string& omitted = network.spec.omitted_in_adapters;
  return concat(network.spec.folder, ".", path.substr(path.starts_with(omitted) ? omitted.size() : 0));
}

/// Fused matrices are split, and alpha / rank is folded into the up matrices.
void write_diffusers_form(const fs::path& path, const OpenedModel& opened, at::ScalarType type,
                          const Metadata& metadata) {
  TensorMap tensors;
  for_each_adapter(opened, [&](const Network& network, const LinearSite& layer, const AttachedAdapter& adapter) {
    const ops::Lora update = adapter.update();
    const Tensor up = update.up.cpu() * update.scale;
    const AdapterSite site = site_of(network, layer, at::kCPU);
    int64_t row = 0;
    for (const auto& [part, features] : layer.parts) {
      const std::string key = diffusers_key(network, part);
      tensors[key + ".lora_A.weight"] = site.as_stored(update.down);
      tensors[key + ".lora_B.weight"] = site.as_stored(up.narrow(0, row, features));
      row += features;
    }
  });
  write_safetensors(path, lazily(tensors, type), metadata);
}

void write_folder(const fs::path& path, const OpenedModel& opened, at::ScalarType type, const Metadata& /*metadata*/) {
  write_model_folder(path, opened, type);
}

bool is_low_rank(const Chosen<AdapterKind>& kind) { return kind.component->traits(kind.options).is_low_rank; }

}  // namespace

std::vector<ExportForm> export_forms(const Config& config) {
  std::vector<ExportForm> forms;
  if (config.trains(Trainable::Kind::adapter)) {
    forms.push_back({".safetensors", write_kohya_form});
    if (is_low_rank(config.adapter.kind)) forms.push_back({".diffusers.safetensors", write_diffusers_form});
  }
  if (config.trains(Trainable::Kind::weights)) forms.push_back({"", write_folder});
  if (config.output.single_file) forms.push_back({".safetensors", write_single_file});
  return forms;
}

std::string describe_exports(const Config& config) {
  if (config.trains(Trainable::Kind::weights))
    return config.output.single_file ? "a diffusers folder and a single file" : "a diffusers folder";
  return is_low_rank(config.adapter.kind)
             ? "kohya's and diffusers' form"
             : "kohya's form only, because diffusers cannot load a " + config.adapter.kind.name;
}

}  // namespace gesso
