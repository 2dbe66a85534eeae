#pragma once

#include <gesso/api.h>
#include <gesso/tensor.h>

#include <functional>

namespace gesso {

/// What a hand-written backward pass is given.
struct Backward {
  Tensors saved;
  Tensors gradients;         ///< one for each output
  std::vector<bool> wanted;  ///< for each input, whether its gradient is needed
};

/// How to compute an output again, with the same strides. Later nodes that would save the output, or a view of it,
/// keep this in its place. That pays when it is cheap and the sources are saved anyway.
struct Remake {
  Tensors sources;
  std::function<Tensor(const Tensors& sources)> make;
};

/// What a forward pass hands over.
struct Forward {
  Tensors outputs;
  /// The tensors that `backward` needs. List them here and capture none, so that autograd can release them.
  Tensors saved;
  /// Returns a gradient for each input, undefined where none is wanted. It may run on another thread.
  std::function<Tensors(const Backward&)> backward;
  Remake remake;  ///< of the first output, if `make` is set
};

/// Runs `forward` with autograd off, and records it as one node that depends on `inputs`. Inputs may be undefined.
/// The node keeps the `Forward` until its backward has run, which it can once.
GESSO_API Tensors with_backward(const Tensors& inputs, const std::function<Forward()>& forward);

/// For a kernel's forward: `compute()`, whose results are small beside the work of making them. A checkpointed block
/// may keep them, and its second run then gets them without the call. Since SDK 1.1.
GESSO_API Tensors worth_keeping(const std::function<Tensors()>& compute);

}  // namespace gesso
