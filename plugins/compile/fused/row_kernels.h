#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define FUSED_INLINE __device__ __forceinline__
#else
#define FUSED_INLINE inline __attribute__((always_inline))
#endif

/// The arithmetic of the kernels that work a row at a time, written once for the CPU and the GPU.
///
/// A kernel is a struct of arguments. `run<T>(item, team)` does one item of its grid, where T is the element type and
/// the team is whatever shares a row: vector lanes on a CPU, a warp or a thread block on a GPU. A team has
///
///     each(n, f)    calls f(i) for every i below n
///     sums(n, f)    adds up the `Pair` that f(i) returns, and gives the result to every member
///
/// For one n, index i always falls to the same member. All arithmetic is in fp32.
namespace fused {

struct Pair {
  float first = 0, second = 0;
};

/// A tensor [B, T, H, D] whose last dimension is contiguous. Strides are in elements, and are 0 where it lacks an axis.
struct Rows {
  void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;

  template <class T>
  FUSED_INLINE T* row(int64_t batch, int64_t token = 0, int64_t head = 0) const {
    return static_cast<T*>(data) + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

/// Cuts [B, T, H] into items, each of which is a run of tokens for one head of one picture.
///
/// A gradient that sums over tokens is added up within each item, into a zeroed fp32 tensor [B, runs, H, D] that the
/// caller then sums. That needs no atomics, and gives the same bits on any number of threads.
struct Grid {
  static constexpr int64_t run_length = 8;

  struct Item {
    int64_t batch, run, head, begin, end;
  };

  int64_t batches = 0, tokens = 0, heads = 1;
  int width = 0;

  int64_t runs = (tokens + run_length - 1) / run_length;
  int64_t items = batches * runs * heads;

  FUSED_INLINE Item operator[](int64_t index) const {
    const int64_t run = index / heads % runs;
    const int64_t end = (run + 1) * run_length;
    return {index / heads / runs, run, index % heads, run * run_length, end < tokens ? end : tokens};
  }
};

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

struct GatedResidualForward {
  Grid grid;
  Rows input, gates, branch, output;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* gate = gates.row<T>(at.batch);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* x = input.row<T>(at.batch, token);
      const T* y = branch.row<T>(at.batch, token);
      T* sum = output.row<T>(at.batch, token);
      team.each(grid.width, [&](int i) { sum[i] = T(float(x[i]) + float(gate[i]) * float(y[i])); });
    }
  }
};

struct GatedResidualBackward {
  Grid grid;
  Rows gradient, gates, branch_gradient;
  Rows branch, gate_sums;  ///< both null if the gate's gradient is not wanted

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const T* gate = gates.row<T>(at.batch);
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* g = gradient.row<T>(at.batch, token);
      T* dy = branch_gradient.row<T>(at.batch, token);
      team.each(grid.width, [&](int i) { dy[i] = T(float(g[i]) * float(gate[i])); });
      if (gate_sums.data == nullptr) continue;
      const T* y = branch.row<T>(at.batch, token);
      auto* gate_sum = gate_sums.row<float>(at.batch, at.run);
      team.each(grid.width, [&](int i) { gate_sum[i] += float(g[i]) * float(y[i]); });
    }
  }
};

}  // namespace fused
