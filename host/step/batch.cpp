#include "step/batch.h"

#include <ATen/CPUGeneratorImpl.h>
#include <gesso/objective.h>

#include "memory/transfer.h"
#include "util/random.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr std::string_view own_prefix = "batch.";

Tensor row(at::ArrayRef<double> values) { return at::tensor(values, at::kDouble).to(at::kFloat).unsqueeze(0); }

/// The logarithm runs from 0.5 at 256x256 to 1.15 at 1024x1024, in a line through the area, as in other trainers.
double shift_for_area(Size size) {
  return std::exp(std::lerp(0.5, 1.15, static_cast<double>(size.area() - (1 << 16)) / ((1 << 20) - (1 << 16))));
}

/// From 0 (clean) to 1 (all noise).
double draw_position(const ObjectiveSettings& objective, const OpenedModel& opened, const Draw& draw, Size bucket,
                     Random random) {
  const double drawn =
      draw.quantile.value_or(timesteps_for(objective, opened.info()) == "logit_normal"
                                 ? 1 / (1 + std::exp(-objective.logit_mean - objective.logit_std * random.normal()))
                                 : random.uniform());
  const double shift = objective.shift_by_resolution
                           ? shift_for_area(bucket)
                           : objective.shift.value_or(opened.model().shift(bucket.width, bucket.height));
  return std::lerp(objective.timestep_range[0], objective.timestep_range[1], shift * drawn / (1 + (shift - 1) * drawn));
}

Tensor normal(at::IntArrayRef shape, Random& random) {
  return at::randn(shape, at::detail::createCPUGenerator(random.next()));
}

/// The pyramid is Jonathan Whitaker's, as sd-scripts has it: each layer is 2 to 4 times as coarse, to the power of its
/// level, and the sum is brought back to unit variance.
Tensor draw_noise(const ObjectiveSettings& objective, const Tensor& latents, Random random) {
  if (latents.is_meta()) return at::empty_like(latents);
  const at::IntArrayRef shape = latents.sizes();
  Tensor noise = normal(shape, random);
  if (objective.adaptive_noise_scale != 0) {
    const Tensor means = latents.mean({2, 3}, /*keepdim=*/true).abs();
    noise +=
        (objective.noise_offset + objective.adaptive_noise_scale * means).clamp_min(0) * normal(means.sizes(), random);
  } else if (objective.noise_offset > 0) {
    noise += objective.noise_offset * normal({1, shape[1], 1, 1}, random);
  }
  for (int level = 0; level < objective.pyramid_levels; ++level) {
    const double coarseness = std::pow(2 + 2 * random.uniform(), level);
    const auto side = [&](int axis) {
      return std::max<int64_t>(1, static_cast<int64_t>(static_cast<double>(shape[axis]) / coarseness));
    };
    noise += std::pow(objective.pyramid_discount, level) *
             at::upsample_bilinear2d(normal({1, shape[1], side(2), side(3)}, random), shape.slice(2), false);
    if (side(2) == 1 || side(3) == 1) break;
  }
  return objective.pyramid_levels > 0 ? noise / noise.std() : noise;
}

Tensor draw_latents(const TensorMap& posterior, Random& random) {
  const Tensor& mean = posterior.at("mean");
  return mean.is_meta() ? mean : mean + posterior.at("deviation") * normal(mean.sizes(), random);
}

}  // namespace

Batch Batch::to(at::Device device) const {
  Batch moved = *this;
  for (auto& [name, tensor] : moved.tensors) tensor = to_device(tensor, device);
  return moved;
}

Conditioning Batch::conditioning() const {
  Conditioning all = tensors;
  std::erase_if(all, [](const auto& entry) { return entry.first.starts_with(own_prefix); });
  return all;
}

TensorMap Batch::fields() const {
  TensorMap all;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(own_prefix)) all[name.substr(own_prefix.size())] = tensor;
  }
  const Tensors columns = all.extract("numbers").mapped().view({-1, std::ssize(numbers), 1, 1, 1}).unbind(1);
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (!all.emplace(numbers[i], columns[i]).second)
      fail("The objective draws a number called ", numbers[i], ", a name that is the host's. Tell its author.");
  }
  return all;
}

BatchBuilder::BatchBuilder(const ObjectiveSettings& settings, const DataPlan& data, const OpenedModel& opened,
                           const BatchSource& source)
    : training_(settings),
      validation_{.kind = settings.kind, .guidance = settings.guidance, .unmasked_weight = settings.unmasked_weight},
      data_(data),
      opened_(opened),
      source_(source) {
  validation_.kind.options = settings.kind.component->for_validation(settings.kind.options);
}

Batch BatchBuilder::one_image(const Draw& draw) const {
  const bool validates = draw.quantile.has_value();
  const ObjectiveSettings& objective = validates ? validation_ : training_;
  const auto random = [&](Purpose purpose) { return Random(validates ? 0 : data_.seed, purpose, draw.position); };
  const Image& image = data_.image(draw);
  const Use use = use_of(data_, draw);
  Batch batch{.tensors = conditioning_for(source_.text(use.caption), guidance_for(objective, opened_.info()),
                                          image.original, use.framing)};

  const TensorMap cached = source_.latents(image, use.framing);
  Random of_latents = random(Purpose::latent);
  const Tensor latents = batch.tensors["batch.latents"] = draw_latents(cached, of_latents);
  batch.tensors["batch.seeds"] = at::tensor(Shape{static_cast<int64_t>(of_latents.next() >> 33)});
  batch.tensors["batch.noise"] = draw_noise(objective, latents, random(Purpose::noise));
  const double floor = objective.unmasked_weight;
  batch.tensors["batch.mask"] = cached.contains("mask") ? floor + (1 - floor) * cached.at("mask")
                                                        : at::ones({1, 1, latents.size(2), latents.size(3)});

  const double position = draw_position(objective, opened_, draw, image.bucket, random(Purpose::timestep));
  const Dataset& dataset = *image.dataset;
  std::vector<double> values{validates ? 1 : dataset.weight * (dataset.regularize ? objective.prior_weight : 1)};
  batch.numbers = {"weight"};
  for (const auto& [name, value] : objective.kind.component->draw(
           opened_.model(), position, random(Purpose::objective).next(), objective.kind.options)) {
    batch.numbers.push_back(name);
    values.push_back(value);
  }
  batch.tensors["batch.numbers"] = row(values);
  return batch;
}

Batch BatchBuilder::build(const Draws& draws) const {
  const OnHost host;
  Batch joined;
  std::map<std::string, Tensors> parts;
  for (const Draw& draw : draws) {
    const Batch one = one_image(draw);
    if (!parts.empty() && one.numbers != joined.numbers) {
      fail("The objective ", training_.kind.name, " draws ", join(one.numbers), " for one image and ",
           join(joined.numbers), " for another. Tell its author.");
    }
    joined.numbers = one.numbers;
    for (const auto& [name, tensor] : one.tensors) parts[name].push_back(tensor);
  }
  for (const TextEncoder* encoder : opened_.model().text_encoders()) pad_to_longest(*encoder, parts);
  for (const auto& [name, tensors] : parts) joined.tensors[name] = at::cat(tensors);
  return joined;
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

}  // namespace gesso
