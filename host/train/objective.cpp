#include "train/objective.h"

#include <ATen/CPUGeneratorImpl.h>

#include "util/random.h"

namespace gesso {
namespace {

/// From 0 (clean) to 1 (all noise).
double draw_position(const Plan& plan, const Model& model, Size bucket, Random random) {
  const double drawn = plan.timesteps == "logit_normal" ? 1 / (1 + std::exp(-random.normal())) : random.uniform();
  const double shift = plan.config.objective.shift.value_or(model.shift(bucket.width, bucket.height));
  return shift * drawn / (1 + (shift - 1) * drawn);
}

}  // namespace

Batch draw_batch(const Plan& plan, const Model& model, const Encoded& encoded, const Draws& pass) {
  std::vector<Batch> pictures;
  for (const Draw& draw : pass) {
    const Picture& picture = plan.manifest.pictures[draw.picture];
    const Posterior posterior = encoded.latents(draw.picture);
    const auto random = [&](Purpose purpose) { return Random(plan.config.train.seed, purpose, draw.position); };
    const auto normal = [&](Purpose purpose) {
      return at::randn(posterior.mean.sizes(), at::detail::createCPUGenerator(random(purpose).next()));
    };
    pictures.push_back(
        {.latents = posterior.mean + posterior.deviation * normal(Purpose::latent),
         .noise = normal(Purpose::noise),
         .levels = level_row(model.noise_level(draw_position(plan, model, picture.bucket, random(Purpose::timestep)))),
         .conditioning =
             conditioning_for(encoded.text(picture.caption), plan.guidance, picture.original, picture.bucket)});
  }
  return join_batches(pictures, plan.device.get());
}

}  // namespace gesso
