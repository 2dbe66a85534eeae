#include "step/objective.h"

#include <ATen/CPUGeneratorImpl.h>

#include "memory/transfer.h"
#include "util/random.h"
#include "util/signals.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

using Objective = Config::Objective;

/// The logarithm runs from 0.5 at 256x256 to 1.15 at 1024x1024, in a line through the area, as in other trainers.
double shift_for_area(Size size) {
  return std::exp(std::lerp(0.5, 1.15, static_cast<double>(size.area() - (1 << 16)) / ((1 << 20) - (1 << 16))));
}

double shifted(double position, double shift) { return shift * position / (1 + (shift - 1) * position); }

/// From 0 (clean) to 1 (all noise).
double draw_position(const Plan& plan, const Model& model, Size bucket, Random random) {
  const Objective& objective = plan.config.objective;
  const double drawn = plan.timesteps == "logit_normal"
                           ? 1 / (1 + std::exp(-objective.logit_mean - objective.logit_std * random.normal()))
                           : random.uniform();
  const double shift = objective.shift_by_resolution
                           ? shift_for_area(bucket)
                           : objective.shift.value_or(model.shift(bucket.width, bucket.height));
  return std::lerp(objective.timestep_range[0], objective.timestep_range[1], shifted(drawn, shift));
}

Tensor normal(at::IntArrayRef shape, Random& random) {
  return at::randn(shape, at::detail::createCPUGenerator(random.next()));
}

/// The pyramid is Jonathan Whitaker's, as sd-scripts has it: each layer is 2 to 4 times as coarse, to the power of its
/// level, and the sum is brought back to unit variance.
Tensor draw_noise(const Objective& objective, const Tensor& latents, Random random) {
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

/// Hang et al. (2023) weigh the error in the clean latent by min(SNR, gamma). This is that weight for the error in
/// whatever the model predicts.
double min_snr_weight(const NoiseLevel& level, double gamma) {
  const double gain = level.target_signal * level.noise - level.target_noise * level.signal;
  if (gamma == 0 || gain == 0) return 1;
  return std::min(level.signal * level.signal, gamma * level.noise * level.noise) / (gain * gain);
}

double huber_threshold(const Objective& objective, const NoiseLevel& level, double position) {
  if (objective.huber_schedule == "exponential") return std::pow(objective.huber_c, position);
  if (objective.huber_schedule == "snr")
    return std::lerp(objective.huber_c, 1, std::pow(level.signal / (level.signal + level.noise), 2));
  return objective.huber_c;
}

/// One image with all but its noise and its level.
Batch clean_batch(const Plan& plan, const EncoderCache& encoded, const Draw& draw, Random random) {
  const Image& image = plan.manifest.images[draw.image];
  const Use use = use_of(plan, draw);
  TensorMap cached = encoded.latents(image, use.framing);
  const Tensor& mean = cached.at("mean");
  const double floor = plan.config.objective.unmasked_weight;
  return {.latents = mean + cached.at("deviation") * normal(mean.sizes(), random),
          .mask = cached.contains("mask") ? floor + (1 - floor) * cached["mask"]
                                          : at::ones({1, 1, mean.size(2), mean.size(3)}),
          .seeds = at::tensor(Shape{static_cast<int64_t>(random.next() >> 33)}),
          .conditioning = conditioning_for(encoded.text(use.caption), plan.guidance, image.original, use.framing)};
}

Batch validation_batch(const Plan& plan, const Model& model, const EncoderCache& encoded, size_t index, double quantile,
                       int64_t number) {
  const OnHost host;
  const Size bucket = plan.manifest.images[index].bucket;
  Random random(0, Purpose::noise, number);
  Batch batch = clean_batch(plan, encoded, {.image = index}, Random(0, Purpose::latent, number));
  batch.noise = normal(batch.latents.sizes(), random);
  batch.levels = level_row(model.noise_level(shifted(quantile, model.shift(bucket.width, bucket.height))));
  return batch;
}

}  // namespace

Batch draw_batch(const Plan& plan, const Model& model, const EncoderCache& encoded, const Draws& pass) {
  const Objective& objective = plan.config.objective;
  const OnHost host;
  std::vector<Batch> batches;
  for (const Draw& draw : pass) {
    const Image& image = plan.manifest.images[draw.image];
    const auto random = [&](Purpose purpose) { return Random(plan.config.train.seed, purpose, draw.position); };
    const double position = draw_position(plan, model, image.bucket, random(Purpose::timestep));
    const NoiseLevel level = model.noise_level(position);
    const double weight = image.dataset->weight * (image.dataset->regularize ? objective.prior_weight : 1) *
                          min_snr_weight(level, objective.min_snr);

    Batch& batch = batches.emplace_back(clean_batch(plan, encoded, draw, random(Purpose::latent)));
    batch.noise = draw_noise(objective, batch.latents, random(Purpose::noise));
    batch.levels = level_row(level, weight, huber_threshold(objective, level, position));
  }
  return join_batches(batches);
}

std::optional<double> validation_loss(const Plan& plan, const Model& model, const EncoderCache& encoded) {
  constexpr int tries = 4;
  const at::NoGradGuard no_grad;
  Tensors losses{at::zeros({}, at::device(plan.device.get()))};
  int64_t number = 0;
  for (size_t i = 0; i < plan.manifest.images.size(); ++i) {
    for (int attempt = 0; plan.manifest.images[i].repeats == 0 && attempt < tries; ++attempt, ++number) {
      if (!plan.world->all().takes(number)) continue;
      if (stop_requested()) return std::nullopt;
      const Batch batch = validation_batch(plan, model, encoded, i, (attempt + 0.5) / tries, number);
      losses.push_back(predict(model, batch.to(plan.device.get()), "l2").loss);
      note_progress();
    }
  }
  return at::stack(losses).sum().item<double>() / static_cast<double>(number);
}

}  // namespace gesso
