#pragma once

#include "row_grid.h"

/// An RMS norm of each head, and then perhaps a rotation of each pair of its features, for up to three tensors of one
/// shape at once. One without weights is only copied. The grid's heads are those of all the tensors.
namespace fused {

template <class Row, class Team>
FUSED_INLINE float inverse_rms(const Row& x, int width, float epsilon, const Team& team) {
  return inverse_root_of_mean(team.sums([&](int i) { return x[i] * x[i]; }), width, epsilon);
}

template <class Row>
struct Offset {
  Row row;
  float offset;
  FUSED_INLINE float operator[](int i) const { return offset + row[i]; }
};

template <class Row>
FUSED_INLINE Offset<Row> offset_by(float offset, const Row& row) {
  return {row, offset};
}

struct HeadsForward : RowWork<Work::heads> {
  struct Part {
    Rows input, weights, output;
  };

  Grid grid;
  Part parts[3];
  uint32_t heads;  ///< of each
  Rows rotations;  ///< may be null
  float epsilon;
  float offset;  ///< is added to the weights

  auto operands() const {
    const auto& [q, k, v] = parts;
    return std::array{q.input, q.weights, q.output, k.input, k.weights, k.output, v.input, v.output, rotations};
  }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const Part& part = parts[at.head / heads];
    const uint32_t head = at.head % heads;
    for (uint32_t token = at.begin; token < at.end; ++token) {
      const T* from = part.input.row<T>(at.batch, token, head);
      T* y = part.output.row<T>(at.batch, token, head);
      if (!part.weights) {
        copy_row(from, y, team);
        continue;
      }
      const auto x = team.load(from);
      const auto weight = offset_by(offset, team.load(part.weights.row<T>(0)));
      if (!rotations) {
        const float norm = inverse_rms(x, grid.width, epsilon, team);
        team.store(y, [&](int i) { return x[i] * norm * weight[i]; });
        continue;
      }
      const auto turn = team.load(rotations.row<float>(at.batch, token));
      const float norm = inverse_rms(x, grid.width, epsilon, team);
      team.pairs().store(y, [&](int i) {
        const float a = x[i] * norm * weight[i];
        const float b = x[i + 1] * norm * weight[i + 1];
        return Pair{a * turn[i] - b * turn[i + 1], b * turn[i] + a * turn[i + 1]};
      });
    }
  }
};

struct HeadsBackward : RowWork<Work::heads> {
  struct Part {
    Rows gradient, input, weights, input_gradient;
    Rows weight_sums;  ///< null if not wanted
  };

  Grid grid;
  Part parts[3];
  uint32_t heads;
  Rows rotations;
  float epsilon;
  float offset;  ///< is added to the weights

  auto operands() const {
    const auto& [q, k, v] = parts;
    return std::array{q.gradient, q.input,          q.weights, q.input_gradient, q.weight_sums,
                      k.gradient, k.input,          k.weights, k.input_gradient, k.weight_sums,
                      v.gradient, v.input_gradient, rotations};
  }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const Part& part = parts[at.head / heads];
    const uint32_t head = at.head % heads;
    const auto tokens = [&](const auto& each_of_them) {
      for (uint32_t token = at.begin; token < at.end; ++token) each_of_them(token);
    };
    const auto with_sums = [&](const auto& columns, const auto& step) {
      if (!part.weight_sums) return tokens([&](uint32_t token) { step(token, [](const auto&) {}); });
      auto sum = columns.zeros(part.weight_sums.row<float>(at.batch, at.run, head));
      tokens([&](uint32_t token) { step(token, [&](const auto& add) { columns.each([&](int i) { add(sum, i); }); }); });
      columns.flush(sum);
    };
    if (!part.weights) {
      tokens([&](uint32_t token) {
        copy_row(part.gradient.row<T>(at.batch, token, head), part.input_gradient.row<T>(at.batch, token, head), team);
      });
    } else if (rotations) {
      with_sums(team.pairs(),
                [&](uint32_t token, const auto& sum) { turned<T>(part, at.batch, token, head, team, sum); });
    } else {
      with_sums(team, [&](uint32_t token, const auto& sum) { straight<T>(part, at.batch, token, head, team, sum); });
    }
  }

  template <class T, class Team, class Sum>
  FUSED_INLINE void straight(const Part& part, uint32_t batch, uint32_t token, uint32_t head, const Team& team,
                             const Sum& add_to_sums) const {
    const auto x = team.load(part.input.row<T>(batch, token, head));
    const auto g = team.load(part.gradient.row<T>(batch, token, head));
    const auto weight = offset_by(offset, team.load(part.weights.row<T>(0)));
    const Pair along = team.sums([&](int i) { return Pair{x[i] * x[i], g[i] * weight[i] * x[i]}; });
    const float norm = inverse_root_of_mean(along.first, grid.width, epsilon);
    const float pull = along.second * norm * norm * reciprocal(static_cast<float>(grid.width));
    add_to_sums([&](auto& sum, int i) { sum[i] += g[i] * x[i] * norm; });
    team.store(part.input_gradient.row<T>(batch, token, head),
               [&](int i) { return norm * (g[i] * weight[i] - x[i] * pull); });
  }

  template <class T, class Team, class Sum>
  FUSED_INLINE void turned(const Part& part, uint32_t batch, uint32_t token, uint32_t head, const Team& team,
                           const Sum& add_to_sums) const {
    const auto x = team.load(part.input.row<T>(batch, token, head));
    const auto g = team.load(part.gradient.row<T>(batch, token, head));
    const auto weight = offset_by(offset, team.load(part.weights.row<T>(0)));
    const auto turn = team.load(rotations.row<float>(batch, token));
    // The gradient of the pair that starts at i, turned back.
    const auto unturned = [&](int i) {
      return Pair{g[i] * turn[i] + g[i + 1] * turn[i + 1], g[i + 1] * turn[i] - g[i] * turn[i + 1]};
    };
    const Pair along = team.pairs().sums([&](int i) {
      const Pair u = unturned(i);
      return Pair{x[i] * x[i] + x[i + 1] * x[i + 1], u.first * weight[i] * x[i] + u.second * weight[i + 1] * x[i + 1]};
    });
    const float norm = inverse_root_of_mean(along.first, grid.width, epsilon);
    const float pull = along.second * norm * norm * reciprocal(static_cast<float>(grid.width));
    add_to_sums([&](auto& sum, int i) {
      const Pair u = unturned(i);
      sum[i] += u.first * x[i] * norm;
      sum[i + 1] += u.second * x[i + 1] * norm;
    });
    team.pairs().store(part.input_gradient.row<T>(batch, token, head), [&](int i) {
      const Pair u = unturned(i);
      return Pair{norm * (u.first * weight[i] - x[i] * pull), norm * (u.second * weight[i + 1] - x[i + 1] * pull)};
    });
  }
};

}  // namespace fused
