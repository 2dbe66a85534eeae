#pragma once

#include <gesso/model_files.h>
#include <gesso/runtime/network.h>

#include "files/safetensors.h"

/// Between the layout that a network declares, the one in its files, and the original one.
namespace gesso {

/// One tensor in a mapped file.
struct FileTensor {
  Tensor view;
  Tensor scale;  ///< for scaled fp8
  Original::Form form = Original::Form::same;
  Shape shape;  ///< as declared

  /// As it is declared; a view of the file if it can be.
  Tensor value() const;
  /// Copies it as it is declared, or as many of its rows as there is room for, and lets go of the pages that were read.
  void copy_to(const Tensor& destination, int64_t first_row = 0) const;
};

/// `whole`, which has the weight's rows, as views by the names of the tensors in the files.
TensorMap parts_of(const WeightState& weight, const Tensor& whole);

/// The tensors under the prefix, as they are stored.
std::map<std::string, FileTensor> open_stored(const StoredTensors& stored);

/// The network's tensors by their declared names, whichever layout the files have. A tensor that is missing,
/// unexpected, or of another shape is an `Error`. Only headers are read.
std::map<std::string, FileTensor> open_weights(const Network& network, const StoredTensors& stored);

/// From the network's tensors by their declared names.
LazyTensors to_original(const Network& network, const LazyTensors& declared);

/// For `Original::Form::halves_swapped`, either way.
inline Tensor swap_halves(const Tensor& x, int64_t axis = 0) {
  const Tensors halves = x.chunk(2, axis);
  return at::cat({halves[1], halves[0]}, axis);
}

}  // namespace gesso
