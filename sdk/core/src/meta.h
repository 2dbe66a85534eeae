#pragma once

#include <gesso/runtime/meta_trace.h>
#include <gesso/tensor.h>

namespace gesso::meta {

/// These add to the counts that `MetaTrace` reports.
void count_flops(double flops);
void count_attention(double flops);

/// That of the trace under way.
const TracedGpu& gpu();

/// Attention on meta tensors. It allocates and saves what the flash kernels of every device do.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v);

}  // namespace gesso::meta
