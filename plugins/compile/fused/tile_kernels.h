#pragma once

#include <variant>

#include "element.h"

/// The kernels that work on tiles of matrices. Pitches and strides are in elements. All rows are whole packs of 16
/// bytes. The two products need tensor cores of compute capability 8.0, and a compute type of 16 bits. The CPU's
/// versions are plain loops that define them.
namespace fused::tiles {

/// output = row_scales * (left x right) * column_scales + bias + low x factor, from int8 codes.
struct Int8Product {
  int rows, columns, depth;
  const int8_t* left;   ///< [rows, depth], contiguous
  const int8_t* right;  ///< contiguous: [columns, depth], or if `right_by_depth` [depth, columns]
  bool right_by_depth;
  const float* row_scales;
  const float* column_scales;  ///< may be null
  const void* bias;            ///< may be null

  int ranks;        ///< a multiple of 8; 0 without adapters
  const void* low;  ///< [rows, ranks], contiguous
  const void* factor;
  int64_t factor_rank_stride, factor_column_stride;

  void* output;  ///< [rows, columns], contiguous
};

/// For each job, adds scale * thin' x wide to an fp32 gradient [rank, columns].
struct LoraGradients {
  static constexpr int most_jobs = 6;

  struct Job {
    const void* thin;  ///< [tokens, rank], and readable up to an even rank
    const void* wide;  ///< [tokens, columns]
    int64_t thin_pitch, wide_pitch;
    int rank, columns;
    float* gradient;
    int64_t rank_stride, column_stride;
    float scale;
  };

  int tokens, count;
  Job jobs[most_jobs];
};

/// Between contiguous matrices of bytes.
struct Transpose {
  int rows, columns;  ///< of `from`
  const uint8_t* from;
  uint8_t* to;
};

using Kernel = std::variant<Int8Product, LoraGradients, Transpose>;

void launch_cpu(const Kernel& kernel, Element element);

/// Queues the kernel on a cudaStream_t, and throws if the launch is refused.
void launch_cuda(const Kernel& kernel, Element element, int device, void* stream);

}  // namespace fused::tiles
