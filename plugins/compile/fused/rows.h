#pragma once

#include <gesso/buffers.h>

#include "launch.h"
#include "tile_kernels.h"

/// Between tensors and the kernels' arguments.
namespace fused {

using gesso::Tensor;

std::optional<Element> element_of(const Tensor& x);

/// On the device of `x`, for its type. On meta tensors nothing is launched.
void launch(const RowKernel& kernel, const Tensor& x);
void launch(const tiles::Kernel& kernel, const Tensor& x);

/// Null for an undefined or a meta tensor.
template <class T = void>
T* address(const Tensor& x) {
  return x.defined() && !x.is_meta() ? static_cast<T*>(x.data_ptr()) : nullptr;
}

/// A copy only if the rows are not contiguous.
inline Tensor with_whole_rows(const Tensor& x) {
  return !x.defined() || x.stride(-1) == 1 ? x : x.clone(at::MemoryFormat::Contiguous);
}

/// For [D], [B, D], [B, T, D] or [B, T, H, D]; null for an undefined tensor.
Rows rows(const Tensor& x);

/// For [B, T, D] or [B, T, H, D].
Grid grid(const Tensor& x, int64_t run_length = 1);

inline bool suits(const Tensor& x, int64_t dimensions) {
  return x.dim() == dimensions && x.numel() > 0 && element_of(x);
}

inline bool matches(const Tensor& operand, const Tensor& x, at::IntArrayRef shape) {
  return operand.defined() && operand.sizes() == shape && operand.scalar_type() == x.scalar_type() &&
         operand.device() == x.device();
}

inline bool per_image(const Tensor& operand, const Tensor& x) { return matches(operand, x, {x.size(0), x.size(2)}); }

inline Tensor like(const Tensor& x) { return x.new_empty(x.sizes()); }

/// For the gradient of `x`.
inline Tensor room_or_new(const gesso::GradientRoom& room, const Tensor& x) {
  const Tensor given = room.take();
  return given.defined() ? given : like(x);
}

/// The tokens whose gradients an item adds up, which leaves FLUX more items than a GPU holds at once.
inline constexpr int64_t summed_tokens = 8;

/// Room for a sum over each run of the grid's tokens, for `x`. Undefined unless it is wanted.
Tensor run_sums(const Tensor& x, const Grid& runs, bool wanted = true);

/// Ends one or two of those, into [B, D] for each image or [D] for all.
void add_up(const gesso::Tensors& sums, const gesso::Tensors& totals);

}  // namespace fused
