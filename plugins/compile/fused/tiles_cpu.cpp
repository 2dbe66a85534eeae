#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <span>

#include "tile_kernels.h"

namespace fused::tiles {
namespace {

template <class T>
float at(const void* data, int64_t index) {
  return static_cast<const T*>(data)[index];
}

template <class T>
void run(const Int8Product& p) {
  const int64_t depth_stride = p.right_by_depth ? p.columns : 1;
  const int64_t column_stride = p.right_by_depth ? 1 : p.depth;
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t column = 0; column < p.columns; ++column) {
      int32_t sum = 0;
      for (int64_t k = 0; k < p.depth; ++k)
        sum += p.left[row * p.depth + k] * p.right[k * depth_stride + column * column_stride];
      float value =
          static_cast<float>(sum) * p.row_scales[row] * (p.column_scales != nullptr ? p.column_scales[column] : 1);
      if (p.bias != nullptr) value += at<T>(p.bias, column);
      for (int64_t rank = 0; rank < p.ranks; ++rank)
        value += at<T>(p.low, row * p.ranks + rank) *
                 at<T>(p.factor, rank * p.factor_rank_stride + column * p.factor_column_stride);
      static_cast<T*>(p.output)[row * p.columns + column] = value;
    }
  }
}

template <class T>
void run(const LoraGradients& all) {
  for (const LoraGradients::Job& job : std::span(all.jobs, all.count)) {
    for (int64_t rank = 0; rank < job.rank; ++rank) {
      for (int64_t column = 0; column < job.columns; ++column) {
        float sum = 0;
        for (int64_t token = 0; token < all.tokens; ++token)
          sum += at<T>(job.thin, token * job.thin_pitch + rank) * at<T>(job.wide, token * job.wide_pitch + column);
        job.gradient[rank * job.rank_stride + column * job.column_stride] += job.scale * sum;
      }
    }
  }
}

template <class T>
void run(const Transpose& t) {
  for (int64_t row = 0; row < t.rows; ++row) {
    for (int64_t column = 0; column < t.columns; ++column)
      t.to[column * t.rows + row] = t.from[row * t.columns + column];
  }
}

}  // namespace

void launch_cpu(const Kernel& kernel, Element element) {
  std::visit([&](const auto& one) { element == Element::fp16 ? run<c10::Half>(one) : run<c10::BFloat16>(one); },
             kernel);
}

}  // namespace fused::tiles
