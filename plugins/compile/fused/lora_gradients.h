#pragma once

#include "row_grid.h"
#include "tensor_cores.h"
#include "tile_kernels.h"

namespace fused::tiles {

/// One block's 16 ranks and 64 columns of one of the `LoraGradients`, over all tokens. The time goes into reading the
/// wide matrix, so its rows go straight to registers, many at a time. Any order of tokens, ranks or columns within a
/// fragment will do, as long as both operands and the result agree on it.
template <class T>
struct GradientStrip {
  static constexpr int ranks = 16, columns = 64, warps = 8, depth = 4;

  /// One column more, so that reading along the ranks meets no bank twice.
  using Sums = float[warps][ranks][columns + 1];

  static constexpr __host__ __device__ int rank_tiles(const LoraGradients::Job& job) {
    return (job.rank + ranks - 1) / ranks;
  }
  static constexpr __host__ __device__ int blocks(const LoraGradients::Job& job) {
    return rank_tiles(job) * ((job.columns + columns - 1) / columns);
  }

  const LoraGradients::Job& job;
  int tokens, block;
  int first_rank = block % rank_tiles(job) * ranks, first_column = block / rank_tiles(job) * columns;
  int warp = static_cast<int>(threadIdx.x / 32), group = static_cast<int>(threadIdx.x % 32 / 4);
  int place = static_cast<int>(threadIdx.x % 4);

  FUSED_INLINE void run(Sums& by_warp) const {
    float sums[8][4] = {};
    for (int token = 16 * depth * warp; token < tokens; token += 16 * depth * warps) add_tokens(sums, token);
#pragma unroll
    for (int k = 0; k < 32; ++k)
      by_warp[warp][2 * group + k % 4 / 2][8 * (2 * place + k % 2) + k / 4] = sums[k / 4][k % 4];
    __syncthreads();

    const bool by_columns = job.column_stride == 1;
    for (int k = static_cast<int>(threadIdx.x); k < ranks * columns; k += 32 * warps) {
      const int rank = by_columns ? k / columns : k % ranks;
      const int column = by_columns ? k % columns : k / ranks;
      if (first_rank + rank >= job.rank || first_column + column >= job.columns) continue;
      float sum = 0;
      for (const auto& own : by_warp) sum += own[rank][column];
      job.gradient[(first_rank + rank) * job.rank_stride + (first_column + column) * job.column_stride] +=
          job.scale * sum;
    }
  }

  /// A lane reads ranks 2 * group and the next, and the 8 columns from 8 * group, for every fourth token. Fragment n
  /// has each lane's column n.
  FUSED_INLINE void add_tokens(float (&sums)[8][4], int first_token) const {
    const int rank = first_rank + 2 * group;
    const int column = first_column + 8 * group;
    uint32_t thin[4 * depth];
    uint4 wide[4 * depth];
#pragma unroll
    for (int k = 0; k < 4 * depth; ++k) {
      const int64_t token = first_token + 4 * k + place;
      thin[k] = 0;
      wide[k] = make_uint4(0, 0, 0, 0);
      if (token < tokens && rank < job.rank)
        thin[k] = *reinterpret_cast<const uint32_t*>(static_cast<const T*>(job.thin) + token * job.thin_pitch + rank);
      if (token < tokens && column < job.columns)
        wide[k] = *reinterpret_cast<const uint4*>(static_cast<const T*>(job.wide) + token * job.wide_pitch + column);
    }
    // The first or the second element of each of two words.
    const auto halves = [](uint32_t one, uint32_t other, int which) {
      return __byte_perm(one, other, which == 0 ? 0x5410 : 0x7632);
    };
#pragma unroll
    for (int k = 0; k < 4 * depth; k += 4) {
      const uint32_t a[4] = {halves(thin[k], thin[k + 1], 0), halves(thin[k], thin[k + 1], 1),
                             halves(thin[k + 2], thin[k + 3], 0), halves(thin[k + 2], thin[k + 3], 1)};
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const auto b = [&](int from) { return halves(word(wide[from], n / 2), word(wide[from + 1], n / 2), n % 2); };
        ptx::multiply<T>(sums[n], a, b(k), b(k + 2));
      }
    }
  }

  static FUSED_INLINE uint32_t word(const uint4& four, int index) {
    if (index < 2) return index == 0 ? four.x : four.y;
    return index == 2 ? four.z : four.w;
  }
};

}  // namespace fused::tiles
