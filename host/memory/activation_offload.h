#pragma once

#include <gesso/runtime/network.h>

namespace gesso {

/// Keeps checkpointed blocks' inputs in RAM. A GPU copies them on a stream of their own: out while their block
/// computes, and back while the block after it does in backward.
class ActivationOffload {
 public:
  /// `ahead` is whether the device, which may be a trace, stands for a GPU.
  ActivationOffload(at::Device device, bool ahead);

  Offloaded operator()(const Tensors& inputs);

 private:
  class Parcel;

  std::optional<c10::Stream> stream_;
  bool ahead_;
  std::weak_ptr<Parcel> last_;
};

}  // namespace gesso
