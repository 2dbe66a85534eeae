#pragma once

#include <type_traits>

#include "curves.h"

namespace fused {

/// Calls `f` with the curve as a constant, so that the choice is made outside the loops.
template <class F>
FUSED_INLINE void with_curve(Curve curve, const F& f) {
  switch (curve) {
    case Curve::gelu: return f(std::integral_constant<Curve, Curve::gelu>());
    case Curve::gelu_tanh: return f(std::integral_constant<Curve, Curve::gelu_tanh>());
    case Curve::quick_gelu: return f(std::integral_constant<Curve, Curve::quick_gelu>());
    case Curve::silu: return f(std::integral_constant<Curve, Curve::silu>());
    case Curve::sigmoid: return f(std::integral_constant<Curve, Curve::sigmoid>());
  }
}

/// Other features of the same tokens, which a kernel copies on its way. Without any, the width is 0.
struct Passenger {
  Rows from, to;
  int width = 0;

  template <class T, class Team>
  FUSED_INLINE void carry(const Grid::Item& at, const Team& team) const {
    if (width == 0) return;
    team.pieces(width, [&](const auto& piece) {
      copy_row(from.row<T>(at.batch, at.begin), to.row<T>(at.batch, at.begin), piece);
    });
  }
};

struct ActivateForward : RowWork<Work::pieces> {
  Grid grid;
  Rows gates;
  Rows factors;  ///< null for a plain activation
  Rows output;
  Curve curve;
  Passenger beside;

  auto operands() const { return std::array{gates, factors, output, beside.from, beside.to}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    T* y = output.row<T>(at.batch, at.begin);
    with_curve(curve, [&](auto which) {
      team.pieces(grid.width, [&](const auto& piece) {
        const auto gate = piece.load(gates.row<T>(at.batch, at.begin));
        const auto value = [&](int i) { return curve_at<decltype(which)::value>(gate[i]).first; };
        if (!factors) return piece.store(y, value);
        const auto x = piece.load(factors.row<T>(at.batch, at.begin));
        piece.store(y, [&](int i) { return value(i) * x[i]; });
      });
    });
    beside.carry<T>(at, team);
  }
};

struct ActivateBackward : RowWork<Work::pieces> {
  Grid grid;
  Rows gradient, gates, factors, gate_gradient, factor_gradient;
  Curve curve;
  Passenger beside;

  auto operands() const {
    return std::array{gradient, gates, factors, gate_gradient, factor_gradient, beside.from, beside.to};
  }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    T* dgate = gate_gradient.row<T>(at.batch, at.begin);
    with_curve(curve, [&](auto which) {
      team.pieces(grid.width, [&](const auto& piece) {
        const auto g = piece.load(gradient.row<T>(at.batch, at.begin));
        const auto gate = piece.load(gates.row<T>(at.batch, at.begin));
        const auto point = [&](int i) { return curve_at<decltype(which)::value>(gate[i]); };
        if (!factors) return piece.store(dgate, [&](int i) { return g[i] * point(i).second; });
        const auto x = piece.load(factors.row<T>(at.batch, at.begin));
        piece.store_both(dgate, factor_gradient.row<T>(at.batch, at.begin), [&](int i) {
          const Pair here = point(i);
          return Pair{g[i] * x[i] * here.second, g[i] * here.first};
        });
      });
    });
    beside.carry<T>(at, team);
  }
};

struct ResidualForward : RowWork<Work::pieces> {
  Grid grid;
  Rows input;
  Rows gates;  ///< may be null
  Rows branch, output;

  auto operands() const { return std::array{input, gates, branch, output}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    T* sum = output.row<T>(at.batch, at.begin);
    team.pieces(grid.width, [&](const auto& piece) {
      const auto x = piece.load(input.row<T>(at.batch, at.begin));
      const auto y = piece.load(branch.row<T>(at.batch, at.begin));
      if (!gates) return piece.store(sum, [&](int i) { return x[i] + y[i]; });
      const auto gate = piece.load(gates.row<T>(at.batch));
      piece.store(sum, [&](int i) { return x[i] + gate[i] * y[i]; });
    });
  }
};

struct GatedResidualBackward : RowWork<Work::pieces> {
  Grid grid;
  Rows gradient, gates, branch_gradient;
  Rows branch, gate_sums;  ///< both null if the gate's gradient is not wanted

  auto operands() const { return std::array{gradient, gates, branch_gradient, branch, gate_sums}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    team.pieces(grid.width, [&](const auto& piece) {
      const auto gate = piece.load(gates.row<T>(at.batch));
      const auto tokens = [&](const auto& add_to_sums) {
        for (uint32_t token = at.begin; token < at.end; ++token) {
          const auto g = piece.load(gradient.row<T>(at.batch, token));
          add_to_sums(token, g);
          piece.store(branch_gradient.row<T>(at.batch, token), [&](int i) { return g[i] * gate[i]; });
        }
      };
      if (!gate_sums) return tokens([](uint32_t, const auto&) {});
      auto sum = piece.zeros(gate_sums.row<float>(at.batch, at.run));
      tokens([&](uint32_t token, const auto& g) {
        const auto y = piece.load(branch.row<T>(at.batch, token));
        piece.each([&](int i) { sum[i] += g[i] * y[i]; });
      });
      piece.flush(sum);
    });
  }
};

}  // namespace fused
