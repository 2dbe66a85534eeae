#pragma once

#include <gesso/runtime/network.h>

namespace gesso {

/// Gives a frozen matrix its `lora_copies`, and returns the copies that fill them. With `bordered`, one that is plain
/// and on the device moves into a larger one, unless the ranks are too many for that to pay. `bias` may be null.
GESSO_API std::vector<ReadsLoraCopies::Copy> lay_out_loras(WeightState& matrix, const WeightState* bias,
                                                           const std::vector<ops::Lora>& loras, bool bordered);

/// 0 if it has none.
inline int64_t border_of(const WeightState& matrix) {
  return matrix.lora_copies && matrix.lora_copies->bordered.defined()
             ? matrix.lora_copies->bordered.size(1) - matrix.shape[1]
             : 0;
}

}  // namespace gesso
