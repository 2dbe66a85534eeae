#pragma once

#include <gesso/model_files.h>
#include <gesso/runtime/network.h>

#include "files/safetensors.h"
#include "model/file_tensor.h"

/// Between the layout that a network declares, the one in its files, and the original one.
namespace gesso {

/// `whole`, which has the weight's rows, as views by the names of the tensors in the files.
TensorMap parts_of(const WeightState& weight, const Tensor& whole);

/// The network's tensors as it declares them, whichever layout the files have. A tensor that is missing,
/// unexpected, or of another shape is an `Error`. Only headers are read.
FileTensors open_weights(const Network& network, const StoredTensors& stored);

/// From the network's tensors by their declared names.
LazyTensors to_original(const Network& network, const LazyTensors& declared);

/// Some declared tensors, laid out as those of `stored` that hold them, under its names. Their other rows are zero.
LazyTensors as_stored(const Network& network, const StoredTensors& stored, const LazyTensors& declared);

/// For `Original::Form::halves_swapped`, either way.
inline Tensor swap_halves(const Tensor& x, int64_t axis = 0) {
  const Tensors halves = x.chunk(2, axis);
  return at::cat({halves[1], halves[0]}, axis);
}

}  // namespace gesso
