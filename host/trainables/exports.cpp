#include "trainables/exports.h"

#include "trainables/adapter.h"
#include "trainables/adapter_keys.h"
#include "trainables/embedding_files.h"
#include "trainables/model_export.h"
#include "util/text.h"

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

/// Fused matrices are split, and alpha / rank is folded into the up matrices.
void write_diffusers_form(const fs::path& path, const OpenedModel& opened, at::ScalarType type,
                          const Metadata& metadata) {
  TensorMap tensors;
  for_each_adapter(opened, [&](const Network& network, const LinearSite& layer, const AttachedAdapter& adapter) {
    if (TensorMap own = adapter.to_diffusers(); !own.empty()) return tensors.merge(own);
    const ops::Lora update = adapter.update();
    const Tensor up = update.up.cpu() * update.scale;
    const AdapterSite site = site_of(network, layer, at::kCPU);
    int64_t row = 0;
    for (const auto& [part, features] : layer.parts) {
      const std::string key = diffusers_key(network, part);
      tensors[key + ".lora_A.weight"] = site.as_filters(update.down);
      tensors[key + ".lora_B.weight"] = site.as_stored(up.narrow(0, row, features));
      row += features;
    }
  });
  write_safetensors(path, lazily(tensors, type), metadata);
}

void write_folder(const fs::path& path, const OpenedModel& opened, at::ScalarType type, const Metadata& /*metadata*/) {
  write_model_folder(path, opened, type);
}

void write_side(const fs::path& path, const OpenedModel& opened, at::ScalarType type, const Metadata& /*metadata*/) {
  write_side_network(path, opened, type);
}

bool has_diffusers_form(const Chosen<AdapterKind>& kind) {
  const AdapterTraits traits = kind.component->traits(kind.options);
  return traits.is_low_rank || traits.has_diffusers_form;
}

/// What tells it from the other words' files: its letters, or if those do not, its number.
std::string file_name_of(const std::vector<NewWord>& words, size_t word) {
  const auto letters = [](const NewWord& one) {
    std::string text = one.token;
    std::erase_if(text, [](unsigned char letter) { return letter < 0x80 && std::isalnum(letter) == 0; });
    return text;
  };
  const std::string own = letters(words[word]);
  if (words.size() == 1) return "";
  return own.empty() || std::ranges::count(words, own, letters) > 1 ? concat(".", own, "-", word + 1)
                                                                    : concat(".", own);
}

}  // namespace

std::vector<ExportForm> export_forms(const Config& config) {
  std::vector<ExportForm> forms;
  if (config.trains(Trainable::Kind::adapter)) {
    forms.push_back({".safetensors", write_kohya_form});
    if (has_diffusers_form(config.adapter.kind)) forms.push_back({".diffusers.safetensors", write_diffusers_form});
  }
  if (!config.is_frozen(Role::denoiser)) forms.push_back({"", write_folder});
  if (!config.is_frozen(Role::side_network)) forms.push_back({"", write_side});
  if (config.output.single_file) forms.push_back({".safetensors", write_single_file});
  for (size_t i = 0; i < config.words.size(); ++i) {
    forms.push_back({file_name_of(config.words, i) + ".embedding.safetensors",
                     [i, token = config.words[i].token](const fs::path& path, const OpenedModel& opened,
                                                        at::ScalarType type, const Metadata& /*metadata*/) {
                       write_embedding(path, opened, i, token, type);
                     }});
  }
  return forms;
}

std::string describe_exports(const Config& config) {
  std::vector<std::string> parts;
  if (config.trains(Trainable::Kind::weights))
    parts.emplace_back(config.output.single_file ? "a diffusers folder and a single file" : "a diffusers folder");
  if (config.trains(Trainable::Kind::adapter)) {
    parts.push_back(has_diffusers_form(config.adapter.kind)
                        ? "kohya's and diffusers' form"
                        : "kohya's form only, because diffusers cannot load a " + config.adapter.kind.name);
  }
  if (!config.words.empty()) parts.push_back(counted(std::ssize(config.words), "embedding"));
  return join(parts, "; ");
}

}  // namespace gesso
