#pragma once

#include <gesso/tensor.h>

namespace gesso {

/// Dropout that is a pure function of the picture's seed, the layer and the element. A recomputed block therefore drops
/// the same features, and so does any cut of an update into passes.
struct Dropout {
  double share = 0;
  Tensor seeds;  ///< [B] on the device during a training pass, and otherwise undefined

  /// `x` holds the pass's pictures one after another.
  Tensor operator()(const Tensor& x, int64_t layer) const {
    constexpr int64_t all_bits = 0x7fffffff;
    Tensor dice = seeds.unsqueeze(1) + at::arange(x.numel() / seeds.size(0), seeds.options());
    for (const int64_t odd : {0x7feb352d, 0x446ca68b, 0x2c1b3c6d}) {
      dice = ((dice + layer).bitwise_and(all_bits) * odd).bitwise_and(all_bits);
      dice = dice.bitwise_xor(dice.bitwise_right_shift(15));
    }
    return x * dice.ge(static_cast<int64_t>(share * all_bits)).view(x.sizes()) / (1 - share);
  }
};

}  // namespace gesso
