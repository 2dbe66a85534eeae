#pragma once

#include <future>

#include "memory/transfer.h"
#include "step/batch.h"

namespace gesso {

/// Builds each micro-batch on a second thread, while the device is busy with the one before it.
class Prefetcher {
 public:
  Prefetcher(const BatchBuilder& builder, at::Device device) : builder_(builder), device_(device) {}

  /// On the device. `following` will probably be asked for next.
  Batch take(const Draws& draws, const Draws& following) {
    const Batch batch = ahead_.valid() && prepared_ == draws ? ahead_.get() : make(draws);
    prepared_ = following;
    ahead_ =
        following.empty() ? std::future<Batch>() : std::async(std::launch::async, &Prefetcher::make, this, following);
    return batch.to(device_);
  }

 private:
  Batch make(const Draws& draws) const {
    const c10::DeviceGuard on_this_gpu(device_);
    Batch batch = builder_.build(draws);
    for (auto& [name, tensor] : batch.tensors) tensor = ready_for(tensor, device_);
    return batch;
  }

  const BatchBuilder& builder_;
  at::Device device_;
  Draws prepared_;
  std::future<Batch> ahead_;
};

}  // namespace gesso
