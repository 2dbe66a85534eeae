#pragma once

#include <gesso/tensor.h>

namespace gesso {

/// Dropout that is a pure function of the image's seed, the layer and the element. A checkpointed block therefore drops
/// the same features, and so does any cut of a step into micro-batches.
struct Dropout {
  double features = 0, ranks = 0, layers = 0;  ///< the shares that are dropped
  Tensor seeds;  ///< [B] on the device during a training micro-batch, and otherwise undefined

  bool is_on() const { return features > 0 || ranks > 0 || layers > 0; }

  /// `low` holds the micro-batch's images one after another, and its last axis is the rank. As in sd-scripts, the
  /// features and ranks that stay grow to make up for the others, and the layers do not.
  Tensor operator()(const Tensor& low, int64_t layer) const {
    constexpr int64_t other_dice = 1 << 20;
    const int64_t rank = low.size(-1);
    Tensor x = low.reshape({seeds.size(0), -1, rank});
    if (features > 0) x = x * kept(x.size(1) * rank, features, layer).view(x.sizes()) / (1 - features);
    if (ranks > 0) x = x * kept(rank, ranks, layer + other_dice).unsqueeze(1) / (1 - ranks);
    if (layers > 0) x = x * kept(1, layers, layer + 2 * other_dice).unsqueeze(1);
    return x.view(low.sizes());
  }

 private:
  /// [B, count]
  Tensor kept(int64_t count, double share, int64_t salt) const {
    constexpr int64_t all_bits = 0x7fffffff;
    Tensor dice = seeds.unsqueeze(1) + at::arange(count, seeds.options());
    for (const int64_t odd : {0x7feb352d, 0x446ca68b, 0x2c1b3c6d}) {
      dice = ((dice + salt).bitwise_and(all_bits) * odd).bitwise_and(all_bits);
      dice = dice.bitwise_xor(dice.bitwise_right_shift(15));
    }
    return dice.ge(static_cast<int64_t>(share * all_bits));
  }
};

}  // namespace gesso
