#pragma once

#include "row_grid.h"

namespace fused {

/// The mean of a row and the reciprocal of its deviation. Backward computes them again rather than reading them.
template <class T, class Team>
FUSED_INLINE Pair moments(const T* x, int width, float epsilon, const Team& team) {
  const float share = 1.0F / static_cast<float>(width);
  const float mean = share * team.sums(width, [&](int i) { return Pair{float(x[i])}; }).first;
  const auto square = [&](int i) { return Pair{(float(x[i]) - mean) * (float(x[i]) - mean)}; };
  return {mean, 1.0F / sqrtf(share * team.sums(width, square).first + epsilon)};
}

template <class T, class Team>
FUSED_INLINE float inverse_rms(const T* x, int width, float epsilon, const Team& team) {
  const float squares = team.sums(width, [&](int i) { return Pair{float(x[i]) * float(x[i])}; }).first;
  return 1.0F / sqrtf(squares / static_cast<float>(width) + epsilon);
}

struct NormModulateForward {
  Grid grid;
  Rows input, shifts, scales, output;
  float epsilon;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* shift = shifts.row<T>(at.batch);
    const T* scale = scales.row<T>(at.batch);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* x = input.row<T>(at.batch, token);
      T* y = output.row<T>(at.batch, token);
      const Pair norm = moments(x, grid.width, epsilon, team);
      team.each(grid.width, [&](int i) {
        y[i] = T((float(x[i]) - norm.first) * norm.second * (1 + float(scale[i])) + float(shift[i]));
      });
    }
  }
};

struct NormModulateBackward {
  Grid grid;
  Rows gradient, input, scales;
  Rows input_gradient;          ///< null if not wanted
  Rows shift_sums, scale_sums;  ///< both null if not wanted
  float epsilon;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* scale = scales.row<T>(at.batch);
    const float share = 1.0F / static_cast<float>(grid.width);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* g = gradient.row<T>(at.batch, token);
      const T* x = input.row<T>(at.batch, token);
      const Pair norm = moments(x, grid.width, epsilon, team);
      const auto normed = [&](int i) { return (float(x[i]) - norm.first) * norm.second; };
      const auto scaled = [&](int i) { return float(g[i]) * (1 + float(scale[i])); };
      if (input_gradient.data != nullptr) {
        T* dx = input_gradient.row<T>(at.batch, token);
        const Pair total = team.sums(grid.width, [&](int i) { return Pair{scaled(i), scaled(i) * normed(i)}; });
        team.each(grid.width, [&](int i) {
          dx[i] = T(norm.second * (scaled(i) - share * (total.first + normed(i) * total.second)));
        });
      }
      if (shift_sums.data != nullptr) {
        auto* shift_sum = shift_sums.row<float>(at.batch, at.run);
        auto* scale_sum = scale_sums.row<float>(at.batch, at.run);
        team.each(grid.width, [&](int i) {
          shift_sum[i] += float(g[i]);
          scale_sum[i] += float(g[i]) * normed(i);
        });
      }
    }
  }
};

struct NormRopeForward {
  Grid grid;
  Rows input, weights, rotations, output;
  float epsilon;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* weight = weights.row<T>(0);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* x = input.row<T>(at.batch, token, at.head);
      const auto* turn = rotations.row<float>(0, token);
      T* y = output.row<T>(at.batch, token, at.head);
      const float norm = inverse_rms(x, grid.width, epsilon, team);
      team.each(grid.width / 2, [&](int64_t pair) {
        const int64_t i = 2 * pair;
        const float a = float(x[i]) * norm * float(weight[i]);
        const float b = float(x[i + 1]) * norm * float(weight[i + 1]);
        y[i] = T(a * turn[i] - b * turn[i + 1]);
        y[i + 1] = T(b * turn[i] + a * turn[i + 1]);
      });
    }
  }
};

struct NormRopeBackward {
  Grid grid;
  Rows gradient, input, weights, rotations, input_gradient;
  Rows weight_sums;  ///< null if not wanted
  float epsilon;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* weight = weights.row<T>(0);
    const int pairs = grid.width / 2;
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* g = gradient.row<T>(at.batch, token, at.head);
      const T* x = input.row<T>(at.batch, token, at.head);
      const auto* turn = rotations.row<float>(0, token);
      T* dx = input_gradient.row<T>(at.batch, token, at.head);
      const float norm = inverse_rms(x, grid.width, epsilon, team);

      // The gradient of the pair that starts at i, turned back.
      const auto unturned = [&](int64_t i) {
        return Pair{float(g[i]) * turn[i] + float(g[i + 1]) * turn[i + 1],
                    float(g[i + 1]) * turn[i] - float(g[i]) * turn[i + 1]};
      };
      const Pair along = team.sums(pairs, [&](int64_t pair) {
        const int64_t i = 2 * pair;
        const Pair u = unturned(i);
        return Pair{u.first * float(weight[i]) * float(x[i]), u.second * float(weight[i + 1]) * float(x[i + 1])};
      });
      const float pull = (along.first + along.second) * norm * norm / static_cast<float>(grid.width);
      team.each(pairs, [&](int64_t pair) {
        const int64_t i = 2 * pair;
        const Pair u = unturned(i);
        dx[i] = T(norm * (u.first * float(weight[i]) - float(x[i]) * pull));
        dx[i + 1] = T(norm * (u.second * float(weight[i + 1]) - float(x[i + 1]) * pull));
      });
      if (weight_sums.data == nullptr) continue;
      auto* weight_sum = weight_sums.row<float>(at.batch, at.run, at.head);
      team.each(pairs, [&](int64_t pair) {
        const int64_t i = 2 * pair;
        const Pair u = unturned(i);
        weight_sum[i] += u.first * float(x[i]) * norm;
        weight_sum[i + 1] += u.second * float(x[i + 1]) * norm;
      });
    }
  }
};

struct RmsNormForward {
  Grid grid;
  Rows input, weights, output;
  float epsilon;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* weight = weights.row<T>(0);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* x = input.row<T>(at.batch, token, at.head);
      T* y = output.row<T>(at.batch, token, at.head);
      const float norm = inverse_rms(x, grid.width, epsilon, team);
      team.each(grid.width, [&](int i) { y[i] = T(float(x[i]) * norm * float(weight[i])); });
    }
  }
};

struct RmsNormBackward {
  Grid grid;
  Rows gradient, input, weights, input_gradient;
  Rows weight_sums;  ///< null if not wanted
  float epsilon;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* weight = weights.row<T>(0);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* g = gradient.row<T>(at.batch, token, at.head);
      const T* x = input.row<T>(at.batch, token, at.head);
      T* dx = input_gradient.row<T>(at.batch, token, at.head);
      const float norm = inverse_rms(x, grid.width, epsilon, team);
      const Pair along =
          team.sums(grid.width, [&](int i) { return Pair{float(g[i]) * float(weight[i]) * float(x[i])}; });
      const float pull = along.first * norm * norm / static_cast<float>(grid.width);
      team.each(grid.width, [&](int i) { dx[i] = T(norm * (float(g[i]) * float(weight[i]) - float(x[i]) * pull)); });
      if (weight_sums.data == nullptr) continue;
      auto* weight_sum = weight_sums.row<float>(at.batch, at.run, at.head);
      team.each(grid.width, [&](int i) { weight_sum[i] += float(g[i]) * float(x[i]) * norm; });
    }
  }
};

}  // namespace fused
