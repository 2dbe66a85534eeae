#pragma once

#include <future>

#include "memory/transfer.h"
#include "step/objective.h"

namespace gesso {

/// Makes each pass's batch on a second thread, while the device is busy with the pass before it.
class Prefetcher {
 public:
  Prefetcher(const Plan& plan, const Model& model, const EncoderCache& encoded)
      : plan_(plan), model_(model), encoded_(encoded) {}

  /// On the device. `following` is the pass that will probably be asked for next.
  Batch take(const Draws& pass, const Draws& following) {
    const Batch batch = ahead_.valid() && prepared_ == pass ? ahead_.get() : make(pass);
    prepared_ = following;
    ahead_ =
        following.empty() ? std::future<Batch>() : std::async(std::launch::async, &Prefetcher::make, this, following);
    return batch.to(plan_.device.get());
  }

 private:
  Batch make(const Draws& pass) const {
    const c10::DeviceGuard on_this_gpu(plan_.device.get());
    TensorMap tensors = draw_batch(plan_, model_, encoded_, pass).flat();
    for (auto& [name, tensor] : tensors) tensor = ready_for(tensor, plan_.device.get());
    return Batch::from_flat(std::move(tensors));
  }

  const Plan& plan_;
  const Model& model_;
  const EncoderCache& encoded_;
  Draws prepared_;
  std::future<Batch> ahead_;
};

}  // namespace gesso
