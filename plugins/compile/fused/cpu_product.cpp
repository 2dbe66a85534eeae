#include "cpu_product.h"

#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/record_function.h>

#ifdef __x86_64__
#include <immintrin.h>

#define FUSED_AVX2 __attribute__((target("avx2,fma")))

namespace fused {
namespace {

// A tile's sums fill 12 of the 16 registers. A panel of the weight stays in the cache while a block of tokens
// passes it.
constexpr int64_t tile_rows = 6, panel_columns = 16, line = 16, block_depth = 768, most_block_rows = 768;

struct alignas(64) Panel {
  float at[block_depth][panel_columns];
};
using Row = std::array<float, block_depth>;

/// Lines of the next panel, which a tile asks for as it goes. The stride is 0 for none.
struct Lines {
  const float* first;
  int64_t stride;
};

/// to = from + tokens x panel, for the first `rows` of a tile.
struct Tile {
  const Row* tokens;
  int64_t rows, depth;
  const float* from;
  int64_t from_pitch;
  float* to;
  int64_t pitch;
};

FUSED_AVX2 void multiply(const Tile& tile, const Panel& panel, Lines ahead) {
  __m256 left[tile_rows] = {};
  __m256 right[tile_rows] = {};
  for (int64_t row = 0; row < tile.rows; ++row) __builtin_prefetch(tile.to + row * tile.pitch);
  const float* next_tokens = tile.tokens[tile_rows].data();
  // A branch in this loop costs 2%, and unrolling it further spills the sums.
  for (int64_t first = 0; first < tile.depth; first += 2) {
    __builtin_prefetch(ahead.first + first / line * ahead.stride, 0, 2);
    __builtin_prefetch(next_tokens + first * tile_rows);
#pragma GCC unroll 2
    for (int64_t k = first; k < first + 2; ++k) {
      const __m256 of_left = _mm256_load_ps(panel.at[k]);
      const __m256 of_right = _mm256_load_ps(panel.at[k] + 8);
#pragma GCC unroll 6
      for (int64_t row = 0; row < tile_rows; ++row) {
        const __m256 token = _mm256_set1_ps(tile.tokens[row][k]);
        left[row] = _mm256_fmadd_ps(token, of_left, left[row]);
        right[row] = _mm256_fmadd_ps(token, of_right, right[row]);
      }
    }
  }
#pragma GCC unroll 6
  for (int64_t row = 0; row < tile_rows; ++row) {
    if (row >= tile.rows) break;
    const float* from = tile.from + row * tile.from_pitch;
    _mm256_storeu_ps(tile.to + row * tile.pitch, _mm256_loadu_ps(from) + left[row]);
    _mm256_storeu_ps(tile.to + row * tile.pitch + 8, _mm256_loadu_ps(from + 8) + right[row]);
  }
}

/// From a weight whose rows are the panel's columns.
FUSED_AVX2 void transpose(const float* weight, int64_t pitch, int64_t depth, Panel& panel) {
  for (int64_t column = 0; column < panel_columns; column += 8) {
    for (int64_t k = 0; k < depth; k += 4) {
      const float* from = weight + column * pitch + k;
      __m256 rows[4];
      for (int64_t i = 0; i < 4; ++i) rows[i] = _mm256_loadu2_m128(from + (i + 4) * pitch, from + i * pitch);
      const __m256 pairs[4] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]),
                               _mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
      for (int64_t i = 0; i < 4; i += 2) {
        _mm256_store_ps(panel.at[k + i] + column, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44));
        _mm256_store_ps(panel.at[k + i + 1] + column, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xee));
      }
    }
  }
}

struct Product {
  const float *x, *weight, *bias;
  float* y;
  int64_t x_pitch, column_stride, depth_stride, columns, all_depth;

  /// Some rows and columns of the result.
  FUSED_AVX2 void run(int64_t first_row, int64_t rows, int64_t first_column, int64_t last_column) const {
    thread_local std::vector<Row> tokens(most_block_rows + tile_rows);
    for (int64_t k = 0; k < all_depth; k += block_depth) {
      const int64_t depth = std::min(block_depth, all_depth - k);
      for (int64_t row = 0; row < rows; ++row)
        std::copy_n(x + (first_row + row) * x_pitch + k, depth, tokens[row].data());
      for (int64_t column = first_column; column < last_column; column += panel_columns)
        add_panel({tokens.data(), rows, depth, nullptr, columns, y + first_row * columns + column, columns}, k, column);
    }
  }

  FUSED_AVX2 void add_panel(const Tile& block, int64_t k, int64_t column) const {
    static constexpr std::array<float, panel_columns> no_bias{};
    const float* own = weight + column * column_stride + k * depth_stride;
    Panel panel;
    if (depth_stride == 1) {
      transpose(own, column_stride, block.depth, panel);
    } else {
      for (int64_t i = 0; i < block.depth; ++i) std::copy_n(own + i * depth_stride, panel_columns, panel.at[i]);
    }
    // The last tiles each ask for a sixteenth of the next panel.
    const int64_t first_asking = std::max<int64_t>(0, block.rows / tile_rows - line);
    const int64_t part_stride = depth_stride == 1 ? column_stride : at::ceil_div(block.depth, line) * depth_stride;
    for (int64_t row = 0; row < block.rows; row += tile_rows) {
      Tile tile = block;
      tile.tokens += row;
      tile.rows = std::min(tile_rows, block.rows - row);
      tile.from = tile.to += row * columns;
      if (k == 0) {
        tile.from = bias != nullptr ? bias + column : no_bias.data();
        tile.from_pitch = 0;
      }
      const int64_t part = row / tile_rows - first_asking;
      const bool asks = part >= 0 && part < line;
      multiply(tile, panel,
               asks ? Lines{own + panel_columns * column_stride + part * part_stride,
                            depth_stride == 1 ? line : depth_stride}
                    : Lines{own, 0});
    }
  }
};

}  // namespace

bool suits_cpu_product(const at::Tensor& x, const at::Tensor& weight) {
  constexpr int64_t fewest_tokens = 16;
  return x.is_cpu() && x.scalar_type() == at::kFloat && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("fma") && x.size(0) >= fewest_tokens && x.stride(1) == 1 && weight.numel() > 0 &&
         weight.size(0) % panel_columns == 0 && weight.size(1) % 4 == 0 &&
         (weight.stride(0) == 1 || weight.stride(1) == 1);
}

at::Tensor cpu_product(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  RECORD_FUNCTION("aten::mm", std::vector<c10::IValue>({x, weight.t()}));  // for profilers and other observers
  const at::Tensor y = at::empty({x.size(0), weight.size(0)}, x.options());
  const at::Tensor dense_bias = bias.defined() ? bias.contiguous() : bias;
  const Product product{.x = x.const_data_ptr<float>(),
                        .weight = weight.const_data_ptr<float>(),
                        .bias = bias.defined() ? dense_bias.const_data_ptr<float>() : nullptr,
                        .y = y.data_ptr<float>(),
                        .x_pitch = x.stride(0),
                        .column_stride = weight.stride(0),
                        .depth_stride = weight.stride(1),
                        .columns = weight.size(0),
                        .all_depth = weight.size(1)};
  const int64_t rows = x.size(0);
  const int64_t blocks = at::ceil_div(rows, most_block_rows);
  const int64_t block_rows = at::round_up(at::ceil_div(rows, blocks), tile_rows);
  const int64_t panels = product.columns / panel_columns;
  at::parallel_for(0, blocks * panels, 2, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin / panels; block * panels < end; ++block) {
      product.run(block * block_rows, std::min(block_rows, rows - block * block_rows),
                  std::max<int64_t>(0, begin - block * panels) * panel_columns,
                  std::min(panels, end - block * panels) * panel_columns);
    }
  });
  return y;
}

}  // namespace fused

#else

bool fused::suits_cpu_product(const at::Tensor& /*x*/, const at::Tensor& /*weight*/) { return false; }

at::Tensor fused::cpu_product(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return at::linear(x, weight, bias);
}

#endif
