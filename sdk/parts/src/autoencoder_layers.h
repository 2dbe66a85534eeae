#pragma once

#include <gesso/parts/autoencoder.h>

namespace gesso::parts {

/// Both halves of a VAE are a plain sequence of these.
using Stage = std::function<Tensor(const Tensor&)>;
using Stages = std::vector<Stage>;

inline Tensor run(const Stages& stages, Tensor x) {
  for (const Stage& stage : stages) x = stage(x);
  return x;
}

inline Tensor padded_for_halving(const Tensor& x) { return at::constant_pad_nd(x, {0, 1, 0, 1}); }
inline Tensor doubled(const Tensor& x) { return at::upsample_nearest2d(x, {2 * x.size(2), 2 * x.size(3)}); }

/// From an encoder's means and logarithms of variances.
inline Posterior distribution_of(const Tensor& moments) {
  const auto [mean, log_variance] = unpack<2>(moments.to(at::kFloat).chunk(2, 1));
  return {.mean = mean, .deviation = at::exp(0.5 * log_variance.clamp(-30, 20))};
}

struct Autoencoder::Layers {
  int64_t channels, reduction;
  std::function<Posterior(const Tensor&)> encode;
  Stage decode;
};

}  // namespace gesso::parts
