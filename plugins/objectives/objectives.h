#pragma once

#include <gesso/objective.h>

namespace objectives {

using namespace gesso;

std::unique_ptr<Objective> denoising();
std::unique_ptr<Objective> dpo();
std::unique_ptr<Objective> orpo();
std::unique_ptr<Objective> lcm();
std::unique_ptr<Objective> slider();

/// What `Objective::draw` gives for `Level`, with `prefix` before each name.
inline std::map<std::string, double> numbers_of(const NoiseLevel& level, const std::string& prefix = "") {
  return {{prefix + "time", level.time},
          {prefix + "alpha", level.signal},
          {prefix + "sigma", level.noise},
          {prefix + "target_signal", level.target_signal},
          {prefix + "target_noise", level.target_noise}};
}

/// Each image's `NoiseLevel`, as [B, 1, 1, 1].
struct Level {
  explicit Level(const TensorMap& batch, const std::string& prefix = "")
      : time(batch.at(prefix + "time")),
        alpha(batch.at(prefix + "alpha")),
        sigma(batch.at(prefix + "sigma")),
        target_signal(batch.at(prefix + "target_signal")),
        target_noise(batch.at(prefix + "target_noise")) {}

  Tensor noised(const Tensor& latents, const Tensor& noise) const { return alpha * latents + sigma * noise; }
  Tensor target(const Tensor& latents, const Tensor& noise) const {
    return target_signal * latents + target_noise * noise;
  }

  /// The clean latents and the noise that a prediction implies.
  std::pair<Tensor, Tensor> implied(const Tensor& noisy, const Tensor& prediction) const {
    const Tensor determinant = alpha * target_noise - sigma * target_signal;
    return {(target_noise * noisy - sigma * prediction) / determinant,
            (alpha * prediction - target_signal * noisy) / determinant};
  }

  Tensor time, alpha, sigma, target_signal, target_noise;
};

/// For each image, under the user's mask. `costs` may have an axis of copies of the batch before the images'.
inline Tensor masked_mean(const Tensor& costs, const ObjectivePass& pass) {
  return (costs * pass.batch().at("mask")).mean({-3, -2, -1});
}

}  // namespace objectives
