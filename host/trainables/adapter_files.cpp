#include "trainables/adapter_files.h"

#include "trainables/adapter_keys.h"

namespace gesso {
namespace {

std::string diffusers_key(const Network& network, const std::string& path) {
  const std::string& omitted = network.spec.omitted_in_adapters;
  return concat(network.spec.folder, ".", path.substr(path.starts_with(omitted) ? omitted.size() : 0));
}

void for_each_adapter(const OpenedModel& opened, const std::function<void(const Network&, const LinearSite&)>& visit) {
  const at::NoGradGuard no_grad;
  for (const auto& network : opened.networks()) {
    for (const auto& layer : network->linears) {
      if (layer->adapter) visit(*network, *layer);
    }
  }
}

}  // namespace

TensorMap kohya_tensors(const OpenedModel& opened) {
  TensorMap tensors;
  for_each_adapter(opened, [&](const Network& network, const LinearSite& layer) {
    for (const auto& [part, own] : dynamic_cast<const HostAdapter&>(*layer.adapter).to_kohya(layer)) {
      for (const auto& [suffix, tensor] : own) tensors[concat(kohya_key(network, layer, part), ".", suffix)] = tensor;
    }
  });
  for (const auto& network : opened.networks())
    tensors.insert(network->offset_sources.begin(), network->offset_sources.end());
  return tensors;
}

TensorMap diffusers_tensors(const OpenedModel& opened) {
  TensorMap tensors;
  for_each_adapter(opened, [&](const Network& network, const LinearSite& layer) {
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

}  // namespace gesso
