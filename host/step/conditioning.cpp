#include "step/conditioning.h"

#include <gesso/runtime/on_host.h>

namespace gesso {

Conditioning conditioning_for(TensorMap text, double guidance, Size original, const Framing& framing) {
  const Size crop = framing.seen_cut();
  const Size size = framing.bucket;
  const Shape geometry{original.height, original.width, crop.height, crop.width, size.height, size.width};
  text["geometry"] = at::tensor(geometry).to(at::kFloat).unsqueeze(0);
  text["guidance"] = at::full({1}, guidance);
  return text;
}

TensorMap image_entries(const std::vector<InputImage>& inputs, const PromptSource& source) {
  const OnHost host;
  TensorMap entries;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorMap cached = source.input(inputs[i]);
    entries[image_name(i)] = inputs[i].as_pixels ? cached.at("pixels").to(at::kFloat) / 127.5 - 1 : cached.at("mean");
    if (inputs[i].is_masked()) entries[inpainting_mask] = cached.at("mask").to(at::kFloat);
    if (i == 0 && !inputs[i].as_pixels) entries[image_deviation] = cached.at("deviation");
  }
  return entries;
}

bool is_of_text(const std::string& name) {
  return name != "geometry" && name != "guidance" && !name.starts_with("image.");
}

Conditioning run_text_encoders(const Model& model, Conditioning conditioning) {
  for (const TextEncoder* encoder : model.text_encoders()) {
    if (const auto ids = conditioning.extract(ids_name(*encoder))) conditioning.merge(encoder->encode(ids.mapped()));
  }
  const auto weight = conditioning.extract(text_weight);
  for (auto& [name, tensor] : conditioning) {
    if (!weight || !is_of_text(name) || !tensor.is_floating_point()) continue;
    Shape spread(tensor.dim(), 1);
    spread[0] = -1;
    tensor = tensor * weight.mapped().to(tensor.scalar_type()).view(spread);
  }
  return conditioning;
}

}  // namespace gesso
