#pragma once

#include <gesso/api.h>
#include <gesso/tensor.h>

#include <functional>
#include <memory>

namespace gesso {

struct BlockState;

/// A block's arithmetic. The host may run it again during backward and on another thread, so it must have no side
/// effects, and must get every tensor other than its own weights through its inputs.
using BlockBody = std::function<Tensors(const Tensors&)>;

/// A handle to a repeated block, made by `Scope::block`, which owns its body. Calling it runs the body under the host's
/// policies.
class GESSO_API Block {
 public:
  explicit Block(std::shared_ptr<BlockState> state) : state_(std::move(state)) {}

  Tensors operator()(const Tensors& inputs) const;

 private:
  std::shared_ptr<BlockState> state_;
};

}  // namespace gesso
