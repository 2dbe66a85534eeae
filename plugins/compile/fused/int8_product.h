#pragma once

#include "row_grid.h"
#include "tensor_cores.h"
#include "tile_kernels.h"

namespace fused::tiles {

/// One block's 128 x 128 tile of an `Int8Product`. Each of four warps has a quarter, as 4 x 8 fragments. The operands
/// come through a ring of three stages of 64 bytes of depth.
///
/// Tensor cores want the depth contiguous, which a weight is only in forward. In backward its tile is loaded as pairs
/// of columns, transposed, and each pair's bytes are then pulled apart: so there is no transposed copy of the weight.
/// That gives a fragment every other one of 16 columns, and forward orders its columns to match.
template <class T, bool RightByDepth>
class Int8Tile {
 public:
  static constexpr int side = 128, step = 64, stages = 3, threads = 128;

  struct Stage {
    uint4 left[side * step / 16], right[side * step / 16];
  };

  FUSED_INLINE explicit Int8Tile(const Int8Product& product) : p_(product) {
    // Neighbouring blocks cover a patch, and so share their operands in the L2 cache.
    constexpr int patch_rows = 8;
    const int block = static_cast<int>(blockIdx.x);
    const int in_patches = patch_rows * tiles(p_.columns);
    const int first = block / in_patches * patch_rows;
    const int rows_here = min(patch_rows, tiles(p_.rows) - first);
    row_ = (first + block % in_patches % rows_here) * side;
    column_ = block % in_patches / rows_here * side;
  }

  static constexpr __host__ __device__ int tiles(int length) { return (length + side - 1) / side; }

  FUSED_INLINE void run(Stage* ring) {
    const int steps = (p_.depth + step - 1) / step;
    for (int k = 0; k < stages - 1; ++k) fetch(ring[k], k * step);
    for (int k = 0, own = 0; k < steps; ++k, own = own + 1 == stages ? 0 : own + 1) {
      ptx::wait_for_groups<stages - 2>();
      __syncthreads();  // this stage is whole, and the one before it has been read
      fetch(ring[own == 0 ? stages - 1 : own - 1], (k + stages - 1) * step);
      multiply(ring[own], 0);
      multiply(ring[own], 1);
    }
    ptx::wait_for_groups<0>();
    finish();
  }

 private:
  /// Packs trade places within a row, so that the same pack of eight rows lies in eight different banks.
  static FUSED_INLINE int place_by_rows(int row, int pack) { return 4 * row + (pack ^ (row / 2 % 4)); }
  static FUSED_INLINE int place_by_depth(int row, int pack) { return 8 * row + (pack ^ (row % 8)); }

  FUSED_INLINE void fetch(Stage& stage, int depth) const {
    const auto copy = [](uint4& to, const int8_t* matrix, int row, int rows, int column, int columns) {
      const bool real = row < rows && column < columns;
      ptx::start_copy(&to, matrix + (real ? int64_t{row} * columns + column : 0), real);
    };
#pragma unroll
    for (int turn = 0; turn < side * step / 16 / threads; ++turn) {
      const int index = turn * threads + static_cast<int>(threadIdx.x % threads);
      const int row = index / 4;
      copy(stage.left[place_by_rows(row, index % 4)], p_.left, row_ + row, p_.rows, depth + index % 4 * 16, p_.depth);
      if constexpr (RightByDepth) {
        // Of 16 depths, the first matrix has 0, 1, 4, 5 and so on, so that a lane's two pairs are four in a row.
        const int line = index / 8;
        const int own_depth = line / 16 * 16 + line % 8 / 2 * 4 + line / 8 % 2 * 2 + line % 2;
        copy(stage.right[place_by_depth(line, index % 8)], p_.right, depth + own_depth, p_.depth,
             column_ + index % 8 * 16, p_.columns);
      } else {
        const int own_column = row / 16 * 16 + row % 8 * 2 + row / 8 % 2;
        copy(stage.right[place_by_rows(row, index % 4)], p_.right, column_ + own_column, p_.columns,
             depth + index % 4 * 16, p_.depth);
      }
    }
    ptx::end_group();
  }

  FUSED_INLINE void multiply(const Stage& stage, int half) {
    uint32_t a[4][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::load_matrices<false>(a[i],
                                &stage.left[place_by_rows(warp_row_ + 16 * i + lane_ % 16, 2 * half + lane_ / 16)]);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t b[4] = {};  // even and odd columns, for each half of the depth
      if constexpr (RightByDepth) {
        uint32_t pairs[4] = {};
        ptx::load_matrices<true>(pairs, &stage.right[place_by_depth(32 * half + lane_, warp_column_ / 16 + j)]);
#pragma unroll
        for (int k = 0; k < 4; ++k) b[k] = __byte_perm(pairs[k & 2], pairs[k | 1], k % 2 == 0 ? 0x6420 : 0x7531);
      } else {
        ptx::load_matrices<false>(
            b, &stage.right[place_by_rows(warp_column_ + 16 * j + lane_ % 16, 2 * half + lane_ / 16)]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::multiply<int8_t>(sums_[i][j][0], a[i], b[0], b[2]);
        ptx::multiply<int8_t>(sums_[i][j][1], a[i], b[1], b[3]);
      }
    }
  }

  /// A lane has four columns in a row: the first and third are in the even fragment.
  FUSED_INLINE void finish() const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int first = column_ + warp_column_ + 16 * j;
      if (first >= p_.columns) break;
      float values[4][2][4];
      rescale(values, j, first + lane_ % 4 * 4);
      for (int rank = 0; rank < p_.ranks; rank += 16) add_adapters(values, rank, first);
#pragma unroll
      for (int line = 0; line < 8; ++line) {
        if (row_of(line) >= p_.rows) continue;
        const auto both = [&](int k) { return joined(T(values[line / 2][0][k]), T(values[line / 2][1][k])); };
        T* to = static_cast<T*>(p_.output) + int64_t{row_of(line)} * p_.columns + first + lane_ % 4 * 4;
        *reinterpret_cast<uint2*>(to) = make_uint2(both(line % 2 * 2), both(line % 2 * 2 + 1));
      }
    }
  }

  /// Of the eight that this lane has.
  FUSED_INLINE int row_of(int line) const { return row_ + warp_row_ + 8 * line + lane_ / 4; }

  static FUSED_INLINE uint32_t joined(T first, T second) {
    return same_bits<uint16_t>(first) | uint32_t{same_bits<uint16_t>(second)} << 16;
  }

  FUSED_INLINE void rescale(float (&values)[4][2][4], int j, int first) const {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float scale = p_.column_scales != nullptr ? p_.column_scales[first + n] : 1;
      const float bias = p_.bias != nullptr ? static_cast<float>(static_cast<const T*>(p_.bias)[first + n]) : 0;
#pragma unroll
      for (int line = 0; line < 8; ++line) {
        const int k = line % 2 * 2 + n / 2;
        const float row_scale = p_.row_scales[min(row_of(line), p_.rows - 1)];
        const int32_t sum = sums_[line / 2][j][n % 2][k];
        values[line / 2][n % 2][k] = static_cast<float>(sum) * row_scale * scale + bias;
      }
    }
  }

  FUSED_INLINE void add_adapters(float (&values)[4][2][4], int first_rank, int first_column) const {
    const auto rank_of = [&](int half) { return first_rank + 8 * half + lane_ % 4 * 2; };
    uint32_t b[2][2];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int64_t column = first_column + lane_ / 4 * 2 + k / 2;
      const auto factor = [&](int rank) {
        return static_cast<const T*>(p_.factor)[rank * p_.factor_rank_stride + column * p_.factor_column_stride];
      };
      b[k / 2][k % 2] = rank_of(k % 2) < p_.ranks ? joined(factor(rank_of(k % 2)), factor(rank_of(k % 2) + 1)) : 0;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t a[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int64_t row = min(row_of(2 * i + k % 2), p_.rows - 1);
        a[k] =
            rank_of(k / 2) < p_.ranks ? static_cast<const uint32_t*>(p_.low)[(row * p_.ranks + rank_of(k / 2)) / 2] : 0;
      }
      ptx::multiply<T>(values[i][0], a, b[0][0], b[0][1]);
      ptx::multiply<T>(values[i][1], a, b[1][0], b[1][1]);
    }
  }

  const Int8Product& p_;
  int row_ = 0, column_ = 0;
  int lane_ = static_cast<int>(threadIdx.x % 32);
  int warp_row_ = static_cast<int>(threadIdx.x / 64 % 2 * 64),
      warp_column_ = static_cast<int>(threadIdx.x / 32 % 2 * 64);
  int32_t sums_[4][4][2][4] = {};
};

}  // namespace fused::tiles
