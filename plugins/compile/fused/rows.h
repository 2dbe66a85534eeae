#pragma once

#include <gesso/tensor.h>

#include "launch.h"

/// Between tensors and the row kernels' arguments.
namespace fused {

std::optional<Element> element_of(const gesso::Tensor& x);

/// On the device of `x`, for its type. On meta tensors nothing is launched.
void launch(const RowKernel& kernel, const gesso::Tensor& x);

/// A copy only if the rows are not contiguous.
inline gesso::Tensor with_whole_rows(const gesso::Tensor& x) {
  return !x.defined() || x.stride(-1) == 1 ? x : x.contiguous();
}

/// For [D], [B, D], [B, T, D] or [B, T, H, D]; null for an undefined tensor.
Rows rows(const gesso::Tensor& x);

/// For [B, T, D] or [B, T, H, D].
Grid grid(const gesso::Tensor& x);

}  // namespace fused
