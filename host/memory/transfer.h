#pragma once

#include <gesso/runtime/on_host.h>
#include <gesso/tensor.h>

#include <functional>
#include <memory>

/// Between the host and a device, which may also be a CPU or a trace. Copies are queued behind the device's other
/// work, so the host may read a result only after waiting for the device.
namespace gesso {

/// Pinned, where the device is a GPU and that is allowed.
Tensor host_empty(at::IntArrayRef shape, at::ScalarType type, at::Device device);
/// What that takes of RAM for a GPU.
int64_t pinned_size(int64_t bytes);
/// Is enough for the staging buffers and the batches.
constexpr int64_t pinned_for_batches = 128 << 20;

/// For a tensor that waits there briefly. The result brings it back.
std::function<Tensor()> offload_to_host(const Tensor& x);
/// For one that stays.
Tensor moved_to_host(const Tensor& x);
/// A tensor of the host's, in a pinned buffer if the device is a GPU and there is one to be had.
Tensor ready_for(const Tensor& x, at::Device device);
Tensor to_device(const Tensor& x, at::Device device);

/// Copies to the device beside its other work.
class Uploader {
 public:
  struct Copy {
    Tensor to;  ///< contiguous
    std::function<Tensor()> from;
    bool pinned = false;
  };

  explicit Uploader(at::Device device);

  /// The copies have landed, for the device, once the result has been called. It must be called before they are freed.
  std::function<void()> start(std::vector<Copy> copies) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace gesso
