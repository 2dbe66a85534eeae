#include "step/batch.h"

#include "memory/transfer.h"

namespace gesso {
namespace {

constexpr std::array<std::pair<const char*, Tensor Batch::*>, 5> fields{{{"batch.latents", &Batch::latents},
                                                                         {"batch.noise", &Batch::noise},
                                                                         {"batch.mask", &Batch::mask},
                                                                         {"batch.levels", &Batch::levels},
                                                                         {"batch.seeds", &Batch::seeds}}};

Tensor row(at::ArrayRef<double> values) { return at::tensor(values, at::kDouble).to(at::kFloat).unsqueeze(0); }

/// The last two are the smooth forms that sd-scripts has under these names.
Tensor error_cost(const Tensor& error, const std::string& loss, const Tensor& c) {
  if (loss == "l2") return error.square();
  if (loss == "l1") return error.abs();
  const Tensor smooth = 2 * error.square() / ((error.square() + c.square()).sqrt() + c);
  return loss == "huber" ? c * smooth : smooth;
}

}  // namespace

TensorMap Batch::flat() const {
  TensorMap all = conditioning;
  for (const auto& [name, field] : fields) all[name] = this->*field;
  return all;
}

Batch Batch::from_flat(TensorMap tensors) {
  Batch batch;
  for (const auto& [name, field] : fields) batch.*field = tensors.extract(name).mapped();
  batch.conditioning = std::move(tensors);
  return batch;
}

Batch Batch::to(at::Device device) const {
  TensorMap all = flat();
  for (auto& [name, tensor] : all) tensor = to_device(tensor, device);
  return from_flat(std::move(all));
}

Batch join_batches(const std::vector<Batch>& batches) {
  std::map<std::string, Tensors> parts;
  for (const Batch& batch : batches) {
    for (const auto& [name, tensor] : batch.flat()) parts[name].push_back(tensor);
  }
  TensorMap joined;
  for (const auto& [name, tensors] : parts) joined[name] = at::cat(tensors);
  return Batch::from_flat(std::move(joined));
}

Tensor level_row(const NoiseLevel& level, double weight, double huber_c) {
  return row({level.time, level.signal, level.noise, level.target_signal, level.target_noise, weight, huber_c});
}

Conditioning conditioning_for(TensorMap text, double guidance, Size original, const Framing& framing) {
  const Size crop = framing.seen_cut();
  const Size size = framing.bucket;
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

Prediction predict(const Model& model, const Batch& batch, const std::string& loss) {
  const Tensors level = batch.levels.view({-1, column_count, 1, 1, 1}).unbind(1);
  const Tensor noisy = level[signal_column] * batch.latents + level[noise_column] * batch.noise;
  const Tensor target = level[target_signal_column] * batch.latents + level[target_noise_column] * batch.noise;
  const Tensor value = model.predict(noisy, level[time_column].flatten(), run_text_encoders(model, batch.conditioning));
  const Tensor costs = error_cost(value - target, loss, level[huber_column]) * (batch.mask * level[weight_column]);
  return {.value = value, .loss = costs.mean({1, 2, 3}).sum()};
}

}  // namespace gesso
