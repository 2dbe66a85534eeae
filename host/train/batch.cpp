#include "train/batch.h"

#include "data/buckets.h"

namespace gesso {
namespace {

Tensor row(at::ArrayRef<double> values) { return at::tensor(values, at::kDouble).to(at::kFloat).unsqueeze(0); }

}  // namespace

Batch join_batches(const std::vector<Batch>& batches, at::Device device) {
  const auto join = [&](const auto& field) {
    Tensors parts;
    for (const Batch& batch : batches) parts.push_back(std::invoke(field, batch));
    return at::cat(parts).to(device);
  };
  Batch joined{.latents = join(&Batch::latents), .noise = join(&Batch::noise), .levels = join(&Batch::levels)};
  for (const auto& entry : batches.at(0).conditioning) {
    joined.conditioning[entry.first] = join([&](const Batch& batch) { return batch.conditioning.at(entry.first); });
  }
  return joined;
}

Tensor level_row(const NoiseLevel& level) {
  return row({level.time, level.signal, level.noise, level.target_signal, level.target_noise});
}

Conditioning conditioning_for(TensorMap text, double guidance, Size original, Size size) {
  const Size crop = crop_offset(original, size);
  const Shape geometry{original.height, original.width, crop.height, crop.width, size.height, size.width};
  text["geometry"] = at::tensor(geometry).to(at::kFloat).unsqueeze(0);
  text["guidance"] = row(guidance)[0];
  return text;
}

Conditioning run_text_encoders(const Model& model, Conditioning conditioning) {
  for (const TextEncoder* encoder : model.text_encoders()) {
    if (const auto ids = conditioning.extract(ids_name(*encoder))) conditioning.merge(encoder->encode(ids.mapped()));
  }
  return conditioning;
}

Prediction predict(const Model& model, const Batch& batch) {
  const Tensors level = batch.levels.view({-1, 5, 1, 1, 1}).unbind(1);
  const Tensor noisy = level[1] * batch.latents + level[2] * batch.noise;
  const Tensor target = level[3] * batch.latents + level[4] * batch.noise;
  const Tensor value = model.predict(noisy, level[0].flatten(), run_text_encoders(model, batch.conditioning));
  return {.value = value, .loss = (value - target).square().mean({1, 2, 3}).sum()};
}

}  // namespace gesso
