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

/// LibTorch rounds a pinned buffer's size up to this.
int64_t power_of_two_for(int64_t size);
/// For a tensor that waits there briefly.
Tensor briefly_pinned(at::IntArrayRef shape, at::ScalarType type, at::Device device);
/// For one that stays.
Tensor moved_to_host(const Tensor& x);
/// A tensor of the host's, in a pinned buffer if the device is a GPU and there is one to be had.
Tensor ready_for(const Tensor& x, at::Device device);
Tensor to_device(const Tensor& x, at::Device device);
/// Queues a copy to the host. The result waits for that, and not for work that was queued after it.
std::function<Tensor()> read_later(const Tensor& x);

c10::Stream current_stream(at::Device gpu);
/// One for copies beside the device's other work, if it is a GPU.
std::optional<c10::Stream> side_stream(at::Device device);

/// Copies to the device beside its other work.
class Uploader {
 public:
  struct Copy {
    Tensor to;  ///< contiguous
    std::function<Tensor()> from;
    bool pinned = false;
  };

  explicit Uploader(at::Device device);
  ~Uploader();
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;

  /// The copies have landed, for the device, once the result has been called. It must be called before they are freed,
  /// and before the uploader is.
  std::function<void()> start(std::vector<Copy> copies) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gesso
