#pragma once

#include "row_grid.h"

namespace fused {

/// e^x within two roundings, in operations that vectorise: a power of two times a polynomial in the rest.
FUSED_INLINE float exponential(float x) {
#ifdef __CUDACC__
  return expf(x);
#else
  x = x < -87 ? -87 : (x > 87 ? 87 : x);
  const int twos = static_cast<int>(x * 1.442695041F + 127.5F);  // with the exponent's bias
  const auto whole = static_cast<float>(twos - 127);
  const float r = (x - whole * 0.693359375F) + whole * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  return series * same_bits<float>(twos << 23);
#endif
}

/// In the order of ops::Activation.
enum class Curve : uint8_t { gelu, gelu_tanh, quick_gelu, silu };

/// The value and the slope. Each curve is x times a function that climbs from 0 to 1.
template <Curve Which>
FUSED_INLINE Pair curve_at(float x) {
  if constexpr (Which == Curve::gelu) {
    // The normal distribution's tail, within 1e-7: Abramowitz and Stegun, 26.2.17.
    const float t = 1 / (1 + 0.2316419F * fabsf(x));
    const float density = 0.3989422804F * exponential(-0.5F * x * x);
    const float tail =
        density * t *
        (0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F))));
    const float share = x < 0 ? tail : 1 - tail;
    return {x * share, share + x * density};
  } else {
    constexpr float linear = Which == Curve::gelu_tanh ? 1.595769122F : (Which == Curve::quick_gelu ? 1.702F : 1);
    constexpr float cubic = Which == Curve::gelu_tanh ? 0.044715F * linear : 0;
    const float share = 1 / (1 + exponential(-x * (linear + cubic * x * x)));
    return {x * share, share + x * share * (1 - share) * (linear + 3 * cubic * x * x)};
  }
}

/// Calls `kernel.with<T, curve>`, so that the choice is made outside the loops.
template <class T, class Kernel, class Team>
FUSED_INLINE void run_with_curve(const Kernel& kernel, const Grid::Item& at, const Team& team) {
  switch (kernel.curve) {
    case Curve::gelu: return kernel.template with<T, Curve::gelu>(at, team);
    case Curve::gelu_tanh: return kernel.template with<T, Curve::gelu_tanh>(at, team);
    case Curve::quick_gelu: return kernel.template with<T, Curve::quick_gelu>(at, team);
    case Curve::silu: return kernel.template with<T, Curve::silu>(at, team);
  }
}

struct ActivateForward {
  Grid grid;
  Rows gates;
  Rows factors;  ///< null for a plain activation
  Rows output;
  Curve curve;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    run_with_curve<T>(*this, at, team);
  }

  template <class T, Curve Which, class Team>
  FUSED_INLINE void with(const Grid::Item& at, const Team& team) const {
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* gate = gates.row<T>(at.batch, token);
      T* y = output.row<T>(at.batch, token);
      if (factors.data == nullptr) {
        team.each(grid.width, [&](int i) { y[i] = T(curve_at<Which>(float(gate[i])).first); });
        continue;
      }
      const T* x = factors.row<T>(at.batch, token);
      team.each(grid.width, [&](int i) { y[i] = T(curve_at<Which>(float(gate[i])).first * float(x[i])); });
    }
  }
};

struct ActivateBackward {
  Grid grid;
  Rows gradient, gates, factors, gate_gradient, factor_gradient;
  Curve curve;

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    run_with_curve<T>(*this, at, team);
  }

  template <class T, Curve Which, class Team>
  FUSED_INLINE void with(const Grid::Item& at, const Team& team) const {
    for (int64_t token = at.begin; token < at.end; ++token) {
      const T* g = gradient.row<T>(at.batch, token);
      const T* gate = gates.row<T>(at.batch, token);
      T* dgate = gate_gradient.row<T>(at.batch, token);
      if (factors.data == nullptr) {
        team.each(grid.width, [&](int i) { dgate[i] = T(float(g[i]) * curve_at<Which>(float(gate[i])).second); });
        continue;
      }
      const T* x = factors.row<T>(at.batch, token);
      T* dx = factor_gradient.row<T>(at.batch, token);
      team.each(grid.width, [&](int i) {
        const Pair point = curve_at<Which>(float(gate[i]));
        dgate[i] = T(float(g[i]) * float(x[i]) * point.second);
        dx[i] = T(float(g[i]) * point.first);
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
