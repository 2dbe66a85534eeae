#pragma once

#include "row_grid.h"

namespace fused {

/// The nearest e4m3 code of a value within 448. Scaled by 2^-120, its exponent and its subnormals line up with fp32's.
FUSED_INLINE uint8_t fp8_code(float value) {
  const auto bits = same_bits<uint32_t>(fabsf(value) * 0x1p-120F);
  return static_cast<uint8_t>((bits + 0x7ffff + ((bits >> 20) & 1)) >> 20 | (value < 0 ? 0x80 : 0));
}

FUSED_INLINE float fp8_value(uint8_t code) {
  const float size = same_bits<float>(uint32_t{code & 0x7fU} << 20) * 0x1p120F;
  return (code & 0x7f) == 0x7f ? NAN : ((code & 0x80) != 0 ? -size : size);
}

FUSED_INLINE float value_of(uint8_t code, bool fp8) {
  return fp8 ? fp8_value(code) : static_cast<float>(static_cast<int8_t>(code));
}

/// Gives each row the scale at which its largest value gets the largest code. Its second reading comes from the cache.
struct QuantizeRows : RowWork<Work::pieces, 16> {
  Grid grid;
  Rows input;
  Rows factors;  ///< fp32, one for each column; or null
  Rows codes, scales;
  bool fp8;
  bool rotates;  ///< the input first; then there are no factors

  auto operands() const { return std::array{input, factors, codes}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const auto each_piece = [&](const auto& use) {
      team.pieces(grid.width, [&](const auto& piece) {
        if (rotates) {
          const auto turned = piece.load_rotated(input.row<T>(0, at.begin));
          return use(piece, [&](int i) { return turned[i]; });
        }
        const auto x = piece.load(input.row<T>(0, at.begin));
        if (!factors) return use(piece, [&](int i) { return x[i]; });
        const auto factor = piece.load(factors.row<float>(0));
        use(piece, [&](int i) { return x[i] * factor[i]; });
      });
    };
    // A value that is not finite makes the scale so, and so reaches the result.
    float largest = 0;
    each_piece([&](const auto& piece, const auto& value) {
      const float here = piece.largest([&](int i) { return fabsf(value(i)); });
      if (same_bits<int>(here) > same_bits<int>(largest)) largest = here;
    });
    const float top = fp8 ? 448 : 127;
    const float inverse = largest > 1e-30F ? top / largest : 0;
    auto* code = codes.row<uint8_t>(0, at.begin);
    each_piece([&](const auto& piece, const auto& value) {
      const auto scaled = [&](int i) { return fminf(fmaxf(value(i) * inverse, -top), top); };
      fp8 ? piece.store(code, [&](int i) { return fp8_code(scaled(i)); })
          : piece.store(code, [&](int i) { return static_cast<int>(rintf(scaled(i))); });
    });
    team.once([&] { *scales.row<float>(0, at.begin) = largest / top; });
  }
};

/// From the library's sums of products of codes to the layer's result.
struct RescaleRows : RowWork<Work::pieces> {
  Grid grid;
  Rows sums, row_scales;
  Rows column_scales, biases;  ///< each may be null
  Rows output;
  bool fp8;  ///< whether the sums are fp32, and not int32

  auto operands() const { return std::array{sums, column_scales, biases, output}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const float scale = *row_scales.row<float>(0, at.begin);
    T* y = output.row<T>(0, at.begin);
    team.pieces(grid.width, [&](const auto& piece) {
      const auto sum = piece.load(sums.row<int32_t>(0, at.begin));
      const auto exact = [&](int i) { return (fp8 ? same_bits<float>(sum.at(i)) : sum[i]) * scale; };
      if (!column_scales) return piece.store(y, exact);
      const auto factor = piece.load(column_scales.row<float>(0));
      if (!biases) return piece.store(y, [&](int i) { return exact(i) * factor[i]; });
      const auto bias = piece.load(biases.row<T>(0));
      piece.store(y, [&](int i) { return exact(i) * factor[i] + bias[i]; });
    });
  }
};

/// A layer on a few tokens, straight from its codes. A token of the grid is a row of the matrix.
struct FewTokensProduct : RowWork<Work::pieces, 16> {
  Grid grid;
  Rows codes, scales, input;
  Rows biases;  ///< may be null
  Rows output;
  int tokens;
  bool fp8;

  auto operands() const { return std::array{codes, input}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    for (int token = 0; token < tokens; ++token) {
      float sum = 0;
      team.pieces(grid.width, [&](const auto& piece) {
        const auto code = piece.load(codes.row<uint8_t>(0, at.begin));
        const auto x = piece.load(input.row<T>(0, token));
        sum += piece.sums([&](int i) { return value_of(code.at(i), fp8) * x[i]; });
      });
      team.once([&] {
        const float bias = biases ? static_cast<float>(biases.row<T>(0)[at.begin]) : 0;
        output.row<T>(0, token)[at.begin] = T(sum * *scales.row<float>(0, at.begin) + bias);
      });
    }
  }
};

}  // namespace fused
