#pragma once

#include <gesso/api.h>
#include <gesso/tensor.h>

#include <memory>
#include <string_view>

/// Lets an op write where its consumer will read, so that nothing has to be copied in between. Since SDK 1.1.
namespace gesso {
namespace ops {

/// `split_with_sizes`, whose backward joins nothing that kernels have put in place. The parts are only for reading.
GESSO_API Tensors split(const Tensor& x, const Shape& sizes, int64_t axis);

/// Into parts of one size.
inline Tensors chunk(const Tensor& x, int64_t count, int64_t axis) {
  return split(x, Shape(count, x.size(axis) / count), axis);
}

}  // namespace ops

/// For a kernel: where the gradient of one of its inputs belongs. Make it before `with_backward`.
class GESSO_API GradientRoom {
 public:
  GradientRoom() = default;
  /// There is room if `x` is a part from `ops::split`, or a `view` of one, and no other kernel has asked for it.
  explicit GradientRoom(const Tensor& x);

  /// In backward: an uninitialised tensor like `x`, with contiguous rows. Undefined if there is no room.
  Tensor take() const;

 private:
  struct Claim;
  std::shared_ptr<const Claim> claim_;
};

/// A `Model` whose `extension` of this name is not null takes results whose rows have gaps between them: it merges
/// their last dimension into others with `reshape`, never with `view`. Only such a model gets `LoraCopies::bordered`.
inline constexpr std::string_view takes_row_gaps = "gesso.row-gaps/1";

/// For a kernel: an uninitialised result or gradient like `x` that a linear layer may read next. If there are bordered
/// weights, spare columns follow each of its rows.
GESSO_API Tensor empty_with_spare_columns(const Tensor& x);

/// Such a tensor as a matrix with `count` more columns, which are the caller's. Undefined for any other tensor, and
/// for a second caller.
GESSO_API Tensor claim_spare_columns(const Tensor& x, int64_t count);

}  // namespace gesso
