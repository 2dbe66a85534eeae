// A key is a prefix, a layer's path and a suffix. The tables have all spellings of the first two, with dots as
// underscores.

#include "trainables/adapter_keys.h"

#include <regex>

namespace gesso {
namespace {

/// What PEFT and torch.compile add to a path. It may stand before the prefix or after it.
std::string_view unwrapped(std::string_view name) {
  for (const std::string_view wrapper : {"base_model_model_", "_orig_mod_"}) {
    if (name.starts_with(wrapper)) name.remove_prefix(wrapper.size());
  }
  return name;
}

std::vector<std::string> prefixes_of(const NetworkSpec& network) {
  std::vector<std::string> all{network.adapter_prefix + "_", network.folder + "_", "lora_" + network.folder + "_"};
  if (network.role == Role::denoiser) {
    all.insert(all.end(),
               {"diffusion_model_", "model_diffusion_model_", "lycoris_", "lora_unet_", "unet_", "unet_unet_", ""});
    return all;
  }
  // The original layout may have it inside the denoiser.
  if (const std::string_view inside = "lora_unet_"; network.adapter_prefix.starts_with(inside))
    all.push_back(concat("diffusion_model_", network.adapter_prefix.substr(inside.size()), "_"));
  // Encoders are counted by their folders, and ComfyUI names them by their kinds. T5's paths tell it from a CLIP.
  const std::string number =
      std::isdigit(network.folder.back()) != 0 ? network.folder.substr(network.folder.size() - 1) : "1";
  all.insert(all.end(), {concat("lora_te", number, "_"), "text_encoders_t5xxl_transformer_"});
  if (number == "1") all.insert(all.end(), {"lora_te_", "text_encoders_clip_l_transformer_"});
  if (number == "2") all.emplace_back("text_encoders_clip_g_transformer_");
  return all;
}

/// Trainers that once put adapters into attention processors: XLabs', and diffusers' of 2023. And converters that
/// leave the dot before the suffix as an underscore.
const std::vector<std::pair<std::regex, std::string>>& path_endings() {
  static const std::vector<std::pair<std::regex, std::string>> all{
      {std::regex("processor_(qkv|proj)_lora1$"), "img_attn_$1"},
      {std::regex("processor_(qkv|proj)_lora2$"), "txt_attn_$1"},
      {std::regex("processor_qkv_lora$"), "linear1_qkv"},
      {std::regex("processor_proj_lora$"), "linear2"},
      {std::regex("self_attn_to_(q|k|v|out)_lora$"), "self_attn_$1_proj"},
      {std::regex("(?:processor_)?to_(q|k|v)_lora$"), "to_$1"},
      {std::regex("(?:processor_)?to_out_lora$"), "to_out_0"},
      {std::regex("_$"), ""}};
  return all;
}

std::string path_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

/// kohya's files name a text encoder's layers as transformers does, even where the checkpoint does not.
Original original_of(const Network& network, const std::string& name) {
  return network.spec.original && network.spec.role == Role::denoiser ? network.spec.original(name)
                                                                      : Original{.name = name};
}

}  // namespace

std::string underscored(std::string path) {
  std::ranges::replace(path, '.', '_');
  return path;
}

AdapterSite site_of(const Network& network, const LinearSite& layer, at::Device device) {
  const Original original = original_of(network, layer.parts[0].name + ".weight");
  return {.weight = layer.weight,
          .in = layer.in,
          .out = layer.out,
          .rows = {.count = layer.out, .halves_swapped = original.form == Original::Form::halves_swapped},
          .device = device,
          .pointwise = layer.weight_state->stored[0].pointwise || layer.window,
          .window = layer.window,
          .path = layer.parts[0].name};
}

std::string original_path(const Network& network, const std::string& path) {
  return path_of(original_of(network, path + ".weight").name);
}

std::string kohya_key(const Network& network, const LinearSite& layer, const std::string& part) {
  if (!part.empty()) return underscored(concat("lora_", network.spec.folder, "_", part));
  const std::string& path = layer.parts[0].name;
  return underscored(concat(network.spec.adapter_prefix, "_",
                            network.adapter_paths == AdapterPaths::declared ? path : original_path(network, path)));
}

std::string diffusers_key(const Network& network, const std::string& path) {
  if (network.adapter_paths == AdapterPaths::original) return "diffusion_model." + original_path(network, path);
  const std::string& omitted = network.spec.omitted_in_adapters;
  return concat(network.spec.folder, ".", path.substr(path.starts_with(omitted) ? omitted.size() : 0));
}

AdapterKey split_key(const std::string& key, const std::map<std::string, std::string>& suffixes) {
  AdapterKey found{.stem = key};
  for (const auto& [spelling, usual] : suffixes) {
    if (key.ends_with("." + spelling) && key.size() - spelling.size() <= found.stem.size())
      found = {key.substr(0, key.size() - spelling.size() - 1), usual};
  }
  return found;
}

KeyIndex::KeyIndex(const std::vector<std::shared_ptr<Network>>& networks) {
  for (const auto& network : networks) {
    if (!network->spec.adapter_prefix.empty()) networks_.push_back(names_in(*network));
  }
}

KeyIndex::Names KeyIndex::names_in(Network& network) {
  std::map<std::string, LinearSite*> layers;
  for (const auto& layer : network.layers()) layers[layer->parts[0].name + ".weight"] = layer.get();
  Names names{.spec = &network.spec, .prefixes = prefixes_of(network.spec)};
  for (const auto& weight : network.weights) {
    const std::vector<WeightState::InFiles>& parts = weight->stored;
    const auto add = [&](const std::string& name, const RowSpan& rows) {
      names.places.emplace(underscored(name), KeyPlace{&network, weight, layers[parts[0].name], rows});
    };
    const Original original = original_of(network, parts[0].name);
    const RowSpan whole{.count = weight->shape.empty() ? 1 : weight->shape[0],
                        .halves_swapped = original.form == Original::Form::halves_swapped};
    add(original.name, whole);
    if (original.name.ends_with(".scale")) {
      add(original.name + ".weight", whole);
      add(path_of(original.name) + ".weight", whole);
    }
    if (parts.size() > 3) {
      const int64_t qkv = parts[0].shape[0] + parts[1].shape[0] + parts[2].shape[0];
      add(path_of(original.name) + "_qkv" + original.name.substr(original.name.rfind('.')), {.count = qkv});
    }
    for (int64_t row = 0; const auto& [name, shape, pointwise, stored_in] : parts) {
      const RowSpan rows =
          parts.size() == 1 && !whole.halves_swapped
              ? whole
              : RowSpan{.first = std::exchange(row, row + shape[0]), .count = shape[0], .part = path_of(name)};
      add(name, rows);
      if (name.starts_with("text_model.")) add(name.substr(name.find('.') + 1), rows);
      const std::string& omitted = network.spec.omitted_in_adapters;
      if (!omitted.empty() && name.starts_with(omitted)) add(name.substr(omitted.size()), rows);
    }
  }
  return names;
}

std::vector<KeyPlace> KeyIndex::find_exactly(std::string_view name) const {
  name = unwrapped(name);
  std::vector<KeyPlace> found;
  for (const auto& [spec, prefixes, places] : networks_) {
    for (const std::string& prefix : prefixes) {
      if (!name.starts_with(prefix)) continue;
      const std::string path(unwrapped(name.substr(prefix.size())));
      for (auto [entry, end] = places.equal_range(path); entry != end; ++entry) found.push_back(entry->second);
      if (!found.empty()) return found;
    }
  }
  return found;
}

std::vector<KeyPlace> KeyIndex::find(const std::string& stem, const std::string& tensor) const {
  constexpr size_t longest_stem = 1000;
  const std::string name = underscored(stem);
  std::vector<KeyPlace> found = find_exactly(concat(name, "_", tensor));
  const bool may_end_so =
      name.size() <= longest_stem && (name.ends_with('_') || name.find("_lora") != std::string::npos);
  for (const auto& [ending, usual] : path_endings()) {
    if (!found.empty() || !may_end_so) break;
    found = find_exactly(concat(std::regex_replace(name, ending, usual), "_", tensor));
  }
  return found;
}

bool KeyIndex::is_dropped(const std::string& stem) const {
  const std::string name = underscored(stem);
  for (const auto& [spec, prefixes, places] : networks_) {
    for (const std::string& prefix : prefixes) {
      if (name.starts_with(prefix) && spec->role == Role::text_encoder && spec->known_name &&
          !spec->known_name(name.substr(prefix.size()) + ".weight"))
        return true;
    }
  }
  return false;
}

}  // namespace gesso
