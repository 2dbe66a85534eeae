#pragma once

#include "curves.h"

/// A group norm with its channels last, where a token is a pixel. So that it spreads over a whole GPU, it is three
/// kernels each way: sums over runs of pixels, a few numbers for each group from those, and a pass over the pixels.
namespace fused {

/// What forward works out for each image and channel, as the tokens of an fp32 tensor [B, 4, C].
enum Coefficient : uint8_t { slope, intercept, group_mean, group_rstd, coefficient_count };

/// For each run of pixels: the mean, and the sum of the squares around it. The run's first pixel is taken from the
/// others, so that a large mean costs no precision.
struct PixelMoments : RowWork<Work::pieces> {
  Grid grid;
  Rows input, means, squares;

  auto operands() const { return std::array{input, means, squares}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const float share = 1 / static_cast<float>(at.end - at.begin);
    team.pieces(grid.width, [&](const auto& piece) {
      const auto origin = piece.load(input.row<T>(at.batch, at.begin));
      auto sum = piece.zeros(means.row<float>(at.batch, at.run));
      auto square = piece.zeros(squares.row<float>(at.batch, at.run));
      for (uint32_t pixel = at.begin + 1; pixel < at.end; ++pixel) {
        const auto x = piece.load(input.row<T>(at.batch, pixel));
        piece.each([&](int i) {
          sum[i] += x[i] - origin[i];
          square[i] += (x[i] - origin[i]) * (x[i] - origin[i]);
        });
      }
      piece.each([&](int i) {
        square[i] -= share * sum[i] * sum[i];
        sum[i] = origin[i] + share * sum[i];
      });
      piece.flush(sum);
      piece.flush(square);
    });
  }
};

/// What the two kernels for groups have in common. A head of their grid is a group, and its width is its channels.
struct Groups {
  Grid runs;                     ///< of pixels
  Rows first_sums, second_sums;  ///< [B, runs, C]

  /// The mean over the group's values of f(channel, the run's pixels, first sum, second sum).
  template <class Team, class F>
  FUSED_INLINE auto mean(const Grid::Item& at, int channels, const Team& team, const F& f) const {
    const float share = 1 / (static_cast<float>(runs.tokens) * static_cast<float>(channels));
    const Pair total = team.sum_of(static_cast<int>(runs.runs) * channels, [&](int k) {
      const uint32_t run = k / channels;
      const int channel = static_cast<int>(at.head) * channels + k % channels;
      const uint32_t pixels = run + 1 < runs.runs ? runs.run_length : runs.tokens - run * runs.run_length;
      return f(channel, static_cast<float>(pixels), first_sums.row<float>(at.batch, run)[channel],
               second_sums.row<float>(at.batch, run)[channel]);
    });
    return Pair{share * total.first, share * total.second};
  }
};

struct GroupMoments : RowWork<Work::scalars> {
  Grid grid;
  Groups groups;
  Rows weights, biases, coefficients;
  float epsilon;

  auto operands() const { return std::array{groups.first_sums, groups.second_sums, coefficients}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const auto values = [](int /*channel*/, float pixels, float own, float /*squares*/) { return Pair{pixels * own}; };
    const float mean = groups.mean(at, grid.width, team, values).first;
    const auto deviations = [&](int /*channel*/, float pixels, float own, float squares) {
      return Pair{squares + pixels * (own - mean) * (own - mean)};
    };
    const float variance = groups.mean(at, grid.width, team, deviations).first;
    const float rstd = 1 / sqrtf((variance < 0 ? 0 : variance) + epsilon);
    team.share(grid.width, [&](int k) {
      const int channel = static_cast<int>(at.head) * grid.width + k;
      const auto own = [&](Coefficient which) -> float& { return coefficients.row<float>(at.batch, which)[channel]; };
      own(slope) = rstd * static_cast<float>(weights.row<T>(0)[channel]);
      own(intercept) = static_cast<float>(biases.row<T>(0)[channel]) - mean * own(slope);
      own(group_mean) = mean;
      own(group_rstd) = rstd;
    });
  }
};

struct GroupNormForward : RowWork<Work::pieces> {
  Grid grid;
  Rows input, coefficients, output;
  bool silu;

  auto operands() const { return std::array{input, coefficients, output}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    team.pieces(grid.width, [&](const auto& piece) {
      const auto a = piece.load(coefficients.row<float>(at.batch, slope));
      const auto b = piece.load(coefficients.row<float>(at.batch, intercept));
      for (uint32_t pixel = at.begin; pixel < at.end; ++pixel) {
        const auto x = piece.load(input.row<T>(at.batch, pixel));
        const auto normed = [&](int i) { return a[i] * x[i] + b[i]; };
        T* y = output.row<T>(at.batch, pixel);
        silu ? piece.store(y, [&](int i) { return curve_at<Curve::silu>(normed(i)).first; }) : piece.store(y, normed);
      }
    });
  }
};

/// What the two passes of backward have in common.
struct NormedGradient {
  Rows gradient, input, coefficients;
  bool silu;

  /// Calls f(pixel, x, slopes, z) for each pixel, where z(i) is the gradient before the SiLU.
  template <class T, class Team, class F>
  FUSED_INLINE void each_pixel(const Grid::Item& at, const Team& piece, const F& f) const {
    const auto a = piece.load(coefficients.row<float>(at.batch, slope));
    const auto b = piece.load(coefficients.row<float>(at.batch, intercept));
    for (uint32_t pixel = at.begin; pixel < at.end; ++pixel) {
      const auto x = piece.load(input.row<T>(at.batch, pixel));
      const auto g = piece.load(gradient.row<T>(at.batch, pixel));
      silu ? f(pixel, x, a, [&](int i) { return g[i] * curve_at<Curve::silu>(a[i] * x[i] + b[i]).second; })
           : f(pixel, x, a, [&](int i) { return g[i]; });
    }
  }
};

/// Sums of that gradient, and of its product with x.
struct PixelGradientSums : RowWork<Work::pieces> {
  Grid grid;
  NormedGradient of;
  Rows sums, products;

  auto operands() const { return std::array{of.gradient, of.input, of.coefficients, sums, products}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    team.pieces(grid.width, [&](const auto& piece) {
      auto sum = piece.zeros(sums.row<float>(at.batch, at.run));
      auto product = piece.zeros(products.row<float>(at.batch, at.run));
      of.each_pixel<T>(at, piece, [&](uint32_t /*pixel*/, const auto& x, const auto& /*slopes*/, const auto& z) {
        piece.each([&](int i) {
          const float own = z(i);
          sum[i] += own;
          product[i] += own * x[i];
        });
      });
      piece.flush(sum);
      piece.flush(product);
    });
  }
};

/// The input's gradient is slope * z + p * x + q. This gives each channel its group's p and q, as `pulls` [B, 2, C].
struct GroupPulls : RowWork<Work::scalars> {
  Grid grid;
  Groups groups;
  Rows coefficients, pulls;

  auto operands() const { return std::array{groups.first_sums, groups.second_sums, pulls}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const int first = static_cast<int>(at.head) * grid.width;
    const float* slopes = coefficients.row<float>(at.batch, slope);
    const float mean = coefficients.row<float>(at.batch, group_mean)[first];
    const float rstd = coefficients.row<float>(at.batch, group_rstd)[first];
    const Pair pull = groups.mean(at, grid.width, team, [&](int channel, float /*pixels*/, float sum, float product) {
      return Pair{slopes[channel] * sum, slopes[channel] * (product - mean * sum)};
    });
    const float p = -rstd * rstd * pull.second;
    team.share(grid.width, [&](int k) {
      pulls.row<float>(at.batch, 0)[first + k] = p;
      pulls.row<float>(at.batch, 1)[first + k] = -pull.first - p * mean;
    });
  }
};

struct GroupNormBackward : RowWork<Work::pieces> {
  Grid grid;
  NormedGradient of;
  Rows pulls, input_gradient;

  auto operands() const { return std::array{of.gradient, of.input, of.coefficients, pulls, input_gradient}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    team.pieces(grid.width, [&](const auto& piece) {
      const auto p = piece.load(pulls.row<float>(at.batch, 0));
      const auto q = piece.load(pulls.row<float>(at.batch, 1));
      of.each_pixel<T>(at, piece, [&](uint32_t pixel, const auto& x, const auto& a, const auto& z) {
        piece.store(input_gradient.row<T>(at.batch, pixel), [&](int i) { return a[i] * z(i) + p[i] * x[i] + q[i]; });
      });
    });
  }
};

}  // namespace fused
