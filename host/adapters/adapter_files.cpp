#include "adapters/adapter_files.h"

#include "model/layouts.h"
#include "util/text.h"

namespace gesso {
namespace {

Original original_of(const Network& network, const LinearSite& layer) {
  const std::string name = layer.parts[0].name + ".weight";
  // kohya's files name a text encoder's layers as transformers does, even where the checkpoint does not.
  return network.spec.original && network.spec.role == Role::denoiser ? network.spec.original(name)
                                                                      : Original{.name = name};
}

std::string kohya_key(const std::string& prefix, std::string path) {
  std::ranges::replace(path, '.', '_');
  return prefix + "_" + path;
}

std::string kohya_key(const Network& network, const LinearSite& layer) {
  const std::string name = original_of(network, layer).name;
  return kohya_key(network.spec.adapter_prefix, name.substr(0, name.rfind('.')));
}

std::string diffusers_key(const Network& network, const std::string& path) {
  const std::string& omitted = network.spec.omitted_in_adapters;
  return concat(network.spec.folder, ".", path.substr(path.starts_with(omitted) ? omitted.size() : 0));
}

void for_each_adapter(const Pipeline& pipeline, const std::function<void(const Network&, const LinearSite&)>& visit) {
  const at::NoGradGuard no_grad;
  for (const auto& network : pipeline.networks()) {
    for (const auto& layer : network->linears) {
      if (layer->adapter) visit(*network, *layer);
    }
  }
}

/// Hands out the file's tensors, and knows which are left.
class AdapterFile {
 public:
  AdapterFile(fs::path path, double strength, at::Device device)
      : path_(std::move(path)), strength_(strength), device_(device) {
    const Safetensors file(path_);
    left_ = file.tensors();
    if (const auto entry = file.metadata().find("lora_adapter_metadata"); entry != file.metadata().end()) {
      peft_ = Json::parse(within_json_limits(entry->second, path_.string()), nullptr, /*allow_exceptions=*/false);
    }
  }

  /// Null if the file has nothing for that layer.
  std::shared_ptr<HostAdapter> take(const Network& network, const LinearSite& layer) {
    const Target target = target_of(network, layer);
    const std::string key = kohya_key(network, layer);
    AdapterTensors found{.tensors = take_under(key), .strength = strength_, .name = concat(path_.string(), ": ", key)};
    if (found.tensors.empty()) found.tensors = take_parts(network, target);
    if (found.tensors.empty()) return nullptr;

    for (auto& [suffix, tensor] : found.tensors) {
      if (suffix != "alpha") tensor = tensor.to(device_);
    }
    std::shared_ptr<HostAdapter> adapter;
    if (found.tensors.contains("lora_down.weight")) adapter = read_lora(target, found);
    if (!adapter && (found.tensors.contains("lokr_w1") || found.tensors.contains("lokr_w1_a")))
      adapter = read_lokr(target, found);
    for (const auto& [suffix, tensor] : found.tensors) left_[concat(key, ".", suffix)] = tensor;
    return adapter;
  }

  void require_all_taken(const std::string& model) const {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : left_) names.push_back(name);
    if (names.empty()) return;
    fail(path_.string(), " has ", counted(std::ssize(names), "tensor"), " that no layer of ", model, " takes (",
         join_some(names, 3), "). Use a LoRA, DoRA or LoKr of linear layers that was made for this model.");
  }

 private:
  /// By their suffixes, as copies in fp32.
  TensorMap take_under(const std::string& key) {
    TensorMap found;
    for (auto entry = left_.lower_bound(key + "."); entry != left_.end() && entry->first.starts_with(key + ".");
         entry = left_.erase(entry)) {
      found[entry->first.substr(key.size() + 1)] = entry->second.to(at::kFloat, false, /*copy=*/true);
    }
    return found;
  }

  /// One of diffusers' layers, with the scale in its up matrix. Undefined if the file has none.
  ops::Lora take_part(const Network& network, const Linear::Part& part, const LinearSite& layer) {
    const std::string& folder = network.spec.folder;
    for (const std::string& key :
         {concat(folder, ".", part.name), diffusers_key(network, part.name), kohya_key("lora_" + folder, part.name)}) {
      AdapterTensors found{.tensors = take_under(key), .name = concat(path_.string(), ": ", key)};
      const bool peft = found.tensors.contains("lora_A.weight");
      const Tensor down = found.take(peft ? "lora_A.weight" : "lora_down.weight");
      const Tensor up = found.take(peft ? "lora_B.weight" : "lora_up.weight");
      if (down.defined() && (!up.defined() || down.dim() != 2 || down.size(1) != layer.in ||
                             up.sizes() != at::IntArrayRef{part.features, down.size(0)})) {
        found.does_not_fit(layer);
      }
      const double scale =
          down.defined() ? found.take_scale(down.size(0)) * peft_scale(folder, part.name, down.size(0)) : 1;
      for (const auto& [suffix, tensor] : found.tensors) left_[concat(key, ".", suffix)] = tensor;
      if (down.defined()) return {.down = down, .up = up * scale};
    }
    return {};
  }

  /// The parts of a fused matrix, as one pair in kohya's form. Parts with different down matrices add up their ranks.
  TensorMap take_parts(const Network& network, const Target& target) {
    Tensors downs;
    Tensors ups;
    int64_t row = 0;
    for (const Linear::Part& part : target.layer.parts) {
      if (const ops::Lora lora = take_part(network, part, target.layer); lora.down.defined()) {
        const Tensor up = at::constant_pad_nd(lora.up, {0, 0, row, target.layer.out - row - part.features});
        if (!downs.empty() && downs.back().equal(lora.down)) {
          ups.back() += up;
        } else {
          downs.push_back(lora.down);
          ups.push_back(up);
        }
      }
      row += part.features;
    }
    if (downs.empty()) return {};
    const Tensor up = at::cat(ups, 1);
    return {{"lora_down.weight", at::cat(downs)}, {"lora_up.weight", target.halves_swapped ? swap_halves(up) : up}};
  }

  /// diffusers keeps alpha in the header, as PEFT's config with the folder before each key.
  double peft_scale(const std::string& folder, const std::string& path, int64_t rank) const {
    if (!peft_.contains(folder + ".lora_alpha")) return 1;
    double alpha = peft_[folder + ".lora_alpha"];
    const Json patterns = peft_.value(folder + ".alpha_pattern", Json::object());
    for (const auto& [suffix, value] : patterns.items()) {
      if (("." + path).ends_with("." + suffix)) alpha = value;
    }
    const auto size = static_cast<double>(rank);
    return alpha / (peft_.value(folder + ".use_rslora", false) ? std::sqrt(size) : size);
  }

  fs::path path_;
  double strength_;
  at::Device device_;
  TensorMap left_;
  Json peft_;
};

}  // namespace

Target target_of(const Network& network, const LinearSite& layer) {
  return {.layer = layer, .halves_swapped = original_of(network, layer).form == Original::Form::halves_swapped};
}

TensorMap kohya_tensors(const Pipeline& pipeline) {
  TensorMap tensors;
  for_each_adapter(pipeline, [&](const Network& network, const LinearSite& layer) {
    for (const auto& [suffix, tensor] : dynamic_cast<const HostAdapter&>(*layer.adapter).to_kohya(layer)) {
      tensors[concat(kohya_key(network, layer), ".", suffix)] = tensor;
    }
  });
  return tensors;
}

TensorMap diffusers_tensors(const Pipeline& pipeline) {
  TensorMap tensors;
  for_each_adapter(pipeline, [&](const Network& network, const LinearSite& layer) {
    const ops::Lora lora = lora_of(*layer.adapter);
    const Tensor up = lora.up.cpu() * lora.scale;
    int64_t row = 0;
    for (const auto& [path, features] : layer.parts) {
      tensors[diffusers_key(network, path) + ".lora_A.weight"] = lora.down;
      tensors[diffusers_key(network, path) + ".lora_B.weight"] = up.narrow(0, row, features);
      row += features;
    }
  });
  return tensors;
}

void attach_file(const Pipeline& pipeline, const fs::path& file, double strength, at::Device device) {
  AdapterFile source(file, strength, device);
  for (const auto& network : pipeline.networks()) {
    if (network->spec.adapter_prefix.empty()) continue;
    for (const auto& layer : network->linears) layer->adapter = source.take(*network, *layer);
  }
  source.require_all_taken(pipeline.info().name);
}

}  // namespace gesso
