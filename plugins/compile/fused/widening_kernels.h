#pragma once

#include "eight_bit_kernels.h"

/// From how a matrix is stored to the compute type.
namespace fused {

struct WidenBytes : RowWork<Work::pieces, 16> {
  Grid grid;
  Rows codes, scales, output;
  bool fp8;

  auto operands() const { return std::array{codes, output}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const float scale = *scales.row<float>(0, at.begin);
    T* y = output.row<T>(0, at.begin);
    team.pieces(grid.width, [&](const auto& piece) {
      const auto code = piece.load(codes.row<uint8_t>(0, at.begin));
      fp8 ? piece.store(y, [&](int i) { return value_of(code.at(i), true) * scale; })
          : piece.store(y, [&](int i) { return value_of(code.at(i), false) * scale; });
    });
  }
};

/// Each byte picks two levels, and `block` columns share a scale.
struct WidenNibbles : RowWork<Work::pieces, 32> {
  static constexpr uint32_t block = 64;

  Grid grid;
  Rows codes, scales, levels, output;

  auto operands() const {
    Rows single_numbers = scales;
    single_numbers.aligned = true;
    return std::array{codes, single_numbers, output};
  }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    struct alignas(2 * sizeof(T)) Two {
      T first, second;
    };
    const auto* table = levels.row<Two>(0);
    const auto* scale = scales.row<float>(0, at.begin);
    team.pieces(grid.width, [&](const auto& piece) {
      const auto code = piece.load_bytes(codes.row<uint8_t>(0, at.begin));
      piece.pairs().store(output.row<T>(0, at.begin), [&](int i) {
        const Two two = table[code.at(i / 2)];
        const float own = scale[static_cast<uint32_t>(piece.column(i)) / block];
        return Pair{static_cast<float>(two.first) * own, static_cast<float>(two.second) * own};
      });
    });
  }
};

/// Many contiguous fp32 matrices, each times a factor, into rows of the compute type. An image of the grid is a matrix,
/// and a token is a share of it.
struct CopyMatrices : RowWork<Work::list, 8> {
  struct Entry {
    const float* from;
    void* to;
    int rows, columns;
    int64_t pitch;
    float factor;
  };

  Grid grid;
  const Entry* entries;  ///< on the device
  Rows all;              ///< only the bytes and the alignment of all of them

  auto operands() const { return std::array{all}; }

  template <class T, class Team>
  FUSED_INLINE void run(const Grid::Item& at, const Team& team) const {
    const Entry entry = entries[at.batch];
    const auto own = team.alone();
    const int packs_in_row = entry.columns / Team::pack;
    const auto start = [&](int64_t share) { return static_cast<int>(share * entry.rows * packs_in_row / grid.tokens); };
    const int first = start(at.begin);
    team.share(start(at.end) - first, [&](int k) {
      const int64_t row = (first + k) / packs_in_row;
      const int column = (first + k) % packs_in_row * Team::pack;
      const auto x = own.load(entry.from + row * entry.columns + column);
      own.store(static_cast<T*>(entry.to) + row * entry.pitch + column, [&](int i) { return x[i] * entry.factor; });
    });
  }
};

}  // namespace fused
