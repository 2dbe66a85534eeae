#include "model/lora.h"

#include <ATen/CPUGeneratorImpl.h>

#include "util/random.h"

namespace gesso {

TensorMap attach_lora(Network& network, const LoraSettings& settings, int64_t seed, at::Device device) {
  TensorMap matrices;
  for (const auto& layer : network.linears) {
    if (!layer->in_block) continue;
    // As in PEFT and kohya: down as a fresh linear layer, and up at zero. It is drawn on the host, so that every
    // device starts alike.
    const Tensor down = at::empty({settings.rank, layer->in}, at::device(device.is_meta() ? device : at::kCPU));
    const double bound = 1 / std::sqrt(static_cast<double>(layer->in));
    if (!device.is_meta()) {
      down.uniform_(-bound, bound,
                    at::detail::createCPUGenerator(Random(seed, Purpose::adapter, std::ssize(matrices)).next()));
    }
    layer->lora = {.down = down.to(device).requires_grad_(),
                   .up = at::zeros({layer->out, settings.rank}, at::device(device)).requires_grad_(),
                   .scale = settings.alpha / static_cast<double>(settings.rank)};
    const std::string name = network.spec.folder + "." + layer->parts[0].name;
    matrices[name + ".lora_down"] = layer->lora.down;
    matrices[name + ".lora_up"] = layer->lora.up;
  }
  if (matrices.empty())
    fail("The model has no blocks to put a LoRA on. Set adapter.name = \"none\" to train all weights.");
  return matrices;
}

void detach_lora(Network& network) {
  for (const auto& layer : network.linears) layer->lora = {};
}

std::string kohya_name(const Network& network, const LinearSite& layer) {
  const NetworkSpec& spec = network.spec;
  std::string path = spec.original_path ? spec.original_path(layer.parts[0].name) : layer.parts[0].name;
  if (path.empty() || spec.adapter_prefix.empty()) return "";
  std::ranges::replace(path, '.', '_');
  return spec.adapter_prefix + "_" + path;
}

TensorMap kohya_tensors(const Network& network, double alpha) {
  TensorMap tensors;
  for (const auto& layer : network.linears) {
    if (!layer->lora.down.defined()) continue;
    const std::string name = kohya_name(network, *layer);
    if (name.empty())
      fail("The family gives ", layer->parts[0].name, " no name in the original layout, so it cannot be exported.");
    tensors[name + ".lora_down.weight"] = layer->lora.down;
    tensors[name + ".lora_up.weight"] = layer->lora.up;
    tensors[name + ".alpha"] = at::scalar_tensor(alpha);
  }
  return tensors;
}

TensorMap diffusers_tensors(const Network& network) {
  TensorMap tensors;
  for (const auto& layer : network.linears) {
    if (!layer->lora.down.defined()) continue;
    const Tensor up = layer->lora.up.detach().cpu() * layer->lora.scale;
    int64_t row = 0;
    for (const auto& [path, features] : layer->parts) {
      tensors[concat(network.spec.folder, ".", path, ".lora_A.weight")] = layer->lora.down;
      tensors[concat(network.spec.folder, ".", path, ".lora_B.weight")] = up.narrow(0, row, features);
      row += features;
    }
  }
  return tensors;
}

}  // namespace gesso
