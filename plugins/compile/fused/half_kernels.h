#pragma once

#include "head_kernels.h"

/// As head_kernels.h, where feature i turns with feature i + D / 2. A thread must hold both, so the grid's width is
/// D / 2 and each row is loaded as two. There is always a rotation.
namespace fused {

template <class Row>
struct Halves {
  Row low, high;
};

template <class T, class Team>
FUSED_INLINE auto load_halves(const T* data, int half, const Team& team) {
  return Halves<decltype(team.load(data))>{team.load(data), team.load(data + half)};
}

template <class T, class Team>
FUSED_INLINE void copy_halves(const T* from, T* to, int half, const Team& team) {
  copy_row(from, to, team);
  copy_row(from + half, to + half, team);
}

/// The operands of a kernel for pairs, and that each half must be whole packs.
template <size_t Count>
std::array<Rows, Count + 1> with_whole_halves(const std::array<Rows, Count>& operands, int half) {
  std::array<Rows, Count + 1> all{whole_packs(half, 8)};
  for (size_t i = 0; i < Count; ++i) all[i + 1] = operands[i];
  return all;
}

struct HalvesForward : RowWork<Work::heads> {
  Grid grid;
  HeadsForward of;

  auto operands() const { return with_whole_halves(of.operands(), grid.width); }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const HeadsForward::Part& part = of.parts[at.head / of.heads];
    const uint32_t head = at.head % of.heads;
    const int half = grid.width;
    for (uint32_t token = at.begin; token < at.end; ++token) {
      const T* from = part.input.row<T>(at.batch, token, head);
      T* y = part.output.row<T>(at.batch, token, head);
      if (!part.weights) {
        copy_halves(from, y, half, team);
        continue;
      }
      const auto x = load_halves(from, half, team);
      const auto weight = load_halves(part.weights.row<T>(0), half, team);
      const auto turn = load_halves(of.rotations.row<float>(at.batch, token), half, team);
      const float squares = team.sums([&](int i) { return x.low[i] * x.low[i] + x.high[i] * x.high[i]; });
      const float norm = inverse_root_of_mean(squares, 2 * half, of.epsilon);
      team.store_both(y, y + half, [&](int i) {
        const float a = x.low[i] * norm * (of.offset + weight.low[i]);
        const float b = x.high[i] * norm * (of.offset + weight.high[i]);
        return Pair{a * turn.low[i] - b * turn.high[i], b * turn.low[i] + a * turn.high[i]};
      });
    }
  }
};

struct HalvesBackward : RowWork<Work::heads> {
  Grid grid;
  HeadsBackward of;

  auto operands() const { return with_whole_halves(of.operands(), grid.width); }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const HeadsBackward::Part& part = of.parts[at.head / of.heads];
    const uint32_t head = at.head % of.heads;
    if (!part.weights) {
      for (uint32_t token = at.begin; token < at.end; ++token) {
        copy_halves(part.gradient.row<T>(at.batch, token, head), part.input_gradient.row<T>(at.batch, token, head),
                    grid.width, team);
      }
      return;
    }
    for (uint32_t token = at.begin; token < at.end; ++token) to_input<T>(part, at.batch, token, head, team);
    // Both halves' sums at once would not fit in the registers.
    for (int side = 0; side < 2 && part.weight_sums; ++side) to_weights<T>(part, at, head, side, team);
  }

  template <class T, class Team>
  FUSED_INLINE void to_input(const HeadsBackward::Part& part, uint32_t batch, uint32_t token, uint32_t head,
                             const Team& team) const {
    const int half = grid.width;
    const auto x = load_halves(part.input.row<T>(batch, token, head), half, team);
    const auto g = load_halves(part.gradient.row<T>(batch, token, head), half, team);
    const auto weight = load_halves(part.weights.row<T>(0), half, team);
    const auto turn = load_halves(of.rotations.row<float>(batch, token), half, team);
    const auto of_normed = [&](int i) {
      return Pair{(g.low[i] * turn.low[i] + g.high[i] * turn.high[i]) * (of.offset + weight.low[i]),
                  (g.high[i] * turn.low[i] - g.low[i] * turn.high[i]) * (of.offset + weight.high[i])};
    };
    const Pair along = team.sums([&](int i) {
      const Pair u = of_normed(i);
      return Pair{x.low[i] * x.low[i] + x.high[i] * x.high[i], u.first * x.low[i] + u.second * x.high[i]};
    });
    const float norm = inverse_root_of_mean(along.first, 2 * half, of.epsilon);
    const float pull = along.second * norm * norm * reciprocal(static_cast<float>(2 * half));
    T* dx = part.input_gradient.row<T>(batch, token, head);
    team.store_both(dx, dx + half, [&](int i) {
      const Pair u = of_normed(i);
      return Pair{norm * (u.first - x.low[i] * pull), norm * (u.second - x.high[i] * pull)};
    });
  }

  template <class T, class Team>
  FUSED_INLINE void to_weights(const HeadsBackward::Part& part, const Grid::Item& at, uint32_t head, int side,
                               const Team& team) const {
    const int own = side * grid.width;
    const int other = grid.width - own;
    const float sign = side == 0 ? 1 : -1;
    auto sum = team.zeros(part.weight_sums.row<float>(at.batch, at.run, head) + own);
    for (uint32_t token = at.begin; token < at.end; ++token) {
      const T* input = part.input.row<T>(at.batch, token, head);
      const T* gradient = part.gradient.row<T>(at.batch, token, head);
      const auto x = team.load(input + own);
      const auto rest = team.load(input + other);
      const auto g = team.load(gradient + own);
      const auto partner = team.load(gradient + other);
      const auto turn = load_halves(of.rotations.row<float>(at.batch, token), grid.width, team);
      const float squares = team.sums([&](int i) { return x[i] * x[i] + rest[i] * rest[i]; });
      const float norm = inverse_root_of_mean(squares, 2 * grid.width, of.epsilon);
      team.each([&](int i) { sum[i] += (g[i] * turn.low[i] + sign * partner[i] * turn.high[i]) * x[i] * norm; });
    }
    team.flush(sum);
  }
};

}  // namespace fused
