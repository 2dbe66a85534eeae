#pragma once

#include <gesso/runtime/quantized.h>
#include <gesso/scope.h>

namespace gesso {

/// One tensor in a mapped file. Nothing of it is read until its values are asked for.
struct FileTensor {
  Shape shape;
  at::ScalarType type = at::kFloat;  ///< of its values; fp32 if it is quantised
  std::string quantised;             ///< the format's name, or empty
  /// Set for a quantised matrix whose rows can be decoded apart.
  std::shared_ptr<const Packing> packing;
  /// Those rows, or else the values; views of the file where they can be.
  std::function<Stored()> read;
  Tensor mapped;  ///< the part of the file that holds them, if any does
  /// The format rounds sides up to multiples of this, and does not say what they were.
  int64_t padded_to = 1;

  static FileTensor plain(const Tensor& view);
  /// `rows` gives it as `packing` says, in any number of rows.
  static FileTensor packed(Shape shape, std::shared_ptr<const Packing> packing, std::function<Stored()> rows,
                           Tensor mapped);

  FileTensor narrow(int64_t first_row, int64_t rows) const;
  /// `reorder` moves the rows of any tensor.
  FileTensor with_rows(const std::function<Tensor(const Tensor&)>& reorder) const;
  /// `change` gets the decoded values, and gives them in the new shape.
  FileTensor with_values(Shape new_shape, const std::function<Tensor(const Tensor&)>& change) const;

  /// A view of the file if it can be.
  Tensor value() const;
  /// Decodes some rows at a time. `visit` gets the first one's index. The pages that were read are let go of.
  void for_rows(const std::function<void(int64_t, const Tensor&)>& visit) const;
  void copy_to(const Tensor& destination) const;
  /// Takes its pages out of the process's resident memory.
  void release() const;
};

using FileTensors = std::map<std::string, FileTensor>;

}  // namespace gesso
