#pragma once

#include <algorithm>

#include "row_grid.h"

namespace fused {

/// e^x. For a CPU it is in operations that vectorise: a power of two times a polynomial in the rest.
FUSED_INLINE float exponential(float x) {
#ifdef __CUDACC__
  return __expf(x);
#else
  // Subnormal numbers are slow, and so the limit leaves room for the callers' products. It is applied to the bits:
  // after a comparison of floats, the compiler has every lane compute the unclamped case too.
  const auto bits = same_bits<int32_t>(x);
  const float nan_or_zero = __builtin_isnan(x) ? x : 0;
  x = same_bits<float>(std::min(bits & INT32_MAX, same_bits<int32_t>(60.0F)) | (bits & INT32_MIN)) + nan_or_zero;
  const int twos = static_cast<int>(x * 1.442695041F + 127.5F);  // with the exponent's bias
  const auto whole = static_cast<float>(twos - 127);
  const float r = (x - whole * 0.693359375F) + whole * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  return series * same_bits<float>(twos << 23);
#endif
}

/// The first are in the order of ops::Activation.
enum class Curve : uint8_t { gelu, gelu_tanh, quick_gelu, silu, sigmoid };

/// The value and the slope. Each activation is x times a function that climbs from 0 to 1.
template <Curve Which>
FUSED_INLINE Pair curve_at(float x) {
  if constexpr (Which == Curve::gelu) {
    // The normal distribution's tail, within 1e-7: Abramowitz and Stegun, 26.2.17.
    const float t = reciprocal(1 + 0.2316419F * fabsf(x));
    const float density = 0.3989422804F * exponential(-0.5F * x * x);
    const float tail =
        density * t *
        (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
    const float share = x < 0 ? tail : 1 - tail;
    return {x * share, share + x * density};
  } else if constexpr (Which == Curve::sigmoid) {
    const float share = reciprocal(1 + exponential(-x));
    return {share, share * (1 - share)};
  } else {
    constexpr float linear = Which == Curve::gelu_tanh ? 1.595769122F : (Which == Curve::quick_gelu ? 1.702F : 1);
    constexpr float cubic = Which == Curve::gelu_tanh ? 0.044715F * linear : 0;
    const float share = reciprocal(1 + exponential(-x * (linear + cubic * x * x)));
    return {x * share, share + x * share * (1 - share) * (linear + 3 * cubic * x * x)};
  }
}

}  // namespace fused
