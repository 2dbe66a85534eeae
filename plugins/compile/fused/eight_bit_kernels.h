#pragma once

#include "row_grid.h"

namespace fused {

/// The nearest e4m3 code of a value within 448. Scaled by 2^-120, its exponent and its subnormals line up with fp32's.
FUSED_INLINE uint8_t fp8_code(float value) {
  const auto bits = same_bits<uint32_t>(fabsf(value) * 0x1p-120F);
  return static_cast<uint8_t>((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20 | (value < 0 ? 0x80 : 0));
}

/// Gives each row the scale at which its largest value gets the largest code.
struct QuantizeRows {
  Grid grid;
  Rows input;
  Rows factors;  ///< fp32, one for each column; or null
  Rows codes, scales;
  bool fp8;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const auto* factor = factors.row<float>(0);
    const float top = fp8 ? 448 : 127;
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* x = input.row<T>(0, token);
      auto* code = codes.row<uint8_t>(0, token);
      const auto value = [&](int i) { return float(x[i]) * (factor != nullptr ? factor[i] : 1); };
      // A value that is not finite makes the scale so, and so reaches the result.
      const float largest = team.largest(grid.width, [&](int i) { return fabsf(value(i)); });
      const float inverse = largest > 1e-30F ? top / largest : 0;
      team.each(grid.width, [&](int i) {
        const float scaled = fminf(fmaxf(value(i) * inverse, -top), top);
        code[i] = fp8 ? fp8_code(scaled) : static_cast<uint8_t>(static_cast<int>(rintf(scaled)));
      });
      team.each(1, [&](int) { *scales.row<float>(0, token) = largest / top; });
    }
  }
};

/// From the sums of products of codes to the layer's result.
struct RescaleRows {
  Grid grid;
  Rows sums, row_scales;
  Rows column_scales, biases;  ///< each may be null
  Rows output;
  bool fp8;  ///< whether the sums are fp32, and not int32

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const auto* factor = column_scales.row<float>(0);
    const T* bias = biases.row<T>(0);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const auto* sum = sums.row<int32_t>(0, token);
      const float scale = *row_scales.row<float>(0, token);
      T* y = output.row<T>(0, token);
      team.each(grid.width, [&](int i) {
        const float exact = fp8 ? same_bits<float>(sum[i]) : static_cast<float>(sum[i]);
        y[i] = T(exact * scale * (factor != nullptr ? factor[i] : 1) + (bias != nullptr ? float(bias[i]) : 0));
      });
    }
  }
};

}  // namespace fused
