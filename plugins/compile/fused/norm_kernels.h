#pragma once

#include "row_grid.h"

namespace fused {

struct NormKind {
  float unit;    ///< is added to the scale: 1 for a modulation, and 0 for a layer's own weights
  bool centres;  ///< whether it is a layer norm, and not an RMS norm
  float epsilon;
};

/// The centre of a row and the reciprocal of its deviation. Backward computes them again rather than reading them.
template <class Row, class Team>
FUSED_INLINE Pair moments(const Row& x, int width, const NormKind& kind, const Team& team) {
  const float mean = kind.centres ? reciprocal(static_cast<float>(width)) * team.sums([&](int i) { return x[i]; }) : 0;
  return {mean,
          inverse_root_of_mean(team.sums([&](int i) { return (x[i] - mean) * (x[i] - mean); }), width, kind.epsilon)};
}

/// norm(x) * (unit + scale) + shift. The shifts may be null.
struct NormForward : RowWork<Work::rows> {
  Grid grid;
  Rows input, shifts, scales, output;
  NormKind kind;

  auto operands() const { return std::array{input, shifts, scales, output}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const auto x = team.load(input.row<T>(at.batch, at.begin));
    const auto scale = team.load(scales.row<T>(at.batch));
    const auto shift = shifts ? team.load(shifts.row<T>(at.batch)) : scale;
    const float shifted = shifts ? 1 : 0;
    const Pair norm = moments(x, grid.width, kind, team);
    team.store(output.row<T>(at.batch, at.begin),
               [&](int i) { return (x[i] - norm.first) * norm.second * (kind.unit + scale[i]) + shifted * shift[i]; });
  }
};

struct NormBackward : RowWork<Work::rows> {
  Grid grid;
  Rows gradient, input, scales;
  Rows residual;                ///< the input's gradient from a residual connection, which is added; or null
  Rows input_gradient;          ///< null if not wanted
  Rows shift_sums, scale_sums;  ///< both null if not wanted
  NormKind kind;

  auto operands() const {
    return std::array{gradient, input, scales, residual, input_gradient, shift_sums, scale_sums};
  }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    if (!shift_sums) return tokens<T>(at, team, [](const auto&, const auto&) {});
    auto shift_sum = team.zeros(shift_sums.row<float>(at.batch, at.run));
    auto scale_sum = team.zeros(scale_sums.row<float>(at.batch, at.run));
    tokens<T>(at, team, [&](const auto& g, const auto& normed) {
      team.each([&](int i) {
        shift_sum[i] += g[i];
        scale_sum[i] += g[i] * normed(i);
      });
    });
    team.flush(shift_sum);
    team.flush(scale_sum);
  }

  template <class T, class Team, class Add>
  FUSED_INLINE void tokens(const Grid::Item& at, const Team& team, const Add& add_to_sums) const {
    const float share = reciprocal(static_cast<float>(grid.width));
    for (uint32_t token = at.begin; token < at.end; ++token) {
      const auto x = team.load(input.row<T>(at.batch, token));
      const auto g = team.load(gradient.row<T>(at.batch, token));
      const auto around = residual ? team.load(residual.row<T>(at.batch, token)) : g;
      const Pair norm = moments(x, grid.width, kind, team);
      const auto normed = [&](int i) { return (x[i] - norm.first) * norm.second; };
      add_to_sums(g, normed);
      if (!input_gradient) continue;
      const auto scale = team.load(scales.row<T>(at.batch));
      const auto scaled = [&](int i) { return g[i] * (kind.unit + scale[i]); };
      const Pair total = team.sums([&](int i) { return Pair{scaled(i), scaled(i) * normed(i)}; });
      const float passed = residual ? 1 : 0;
      const float of_mean = kind.centres ? total.first : 0;
      team.store(input_gradient.row<T>(at.batch, token), [&](int i) {
        return norm.second * (scaled(i) - share * (of_mean + normed(i) * total.second)) + passed * around[i];
      });
    }
  }
};

/// Ends one or two sums over tokens. An item is `strip` columns of one of them, for one image.
struct AddUpRuns : RowWork<Work::list, 8> {
  static constexpr int strip = 8;

  Grid grid;       ///< a token is a strip, a head is one of the sums, and the width is the number of runs
  Rows sums[2];    ///< [B, runs, columns]
  Rows totals[2];  ///< [B, columns]
  int columns;

  auto operands() const { return std::array{sums[0], sums[1], totals[0], totals[1], whole_packs(columns, strip)}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const auto own = team.alone();
    const int start = static_cast<int>(at.begin) * strip;
    for (int first = start; first < start + strip && first < columns; first += Team::pack) {
      float total[Team::pack] = {};
      team.share(grid.width, [&](int run) {
        const auto part = own.load(sums[at.head].row<float>(at.batch, run) + first);
        own.each([&](int i) { total[i] += part[i]; });
      });
      own.each([&](int i) { total[i] = team.total(total[i]); });
      team.once([&] { own.store(totals[at.head].row<T>(at.batch) + first, [&](int i) { return total[i]; }); });
    }
  }
};

}  // namespace fused
