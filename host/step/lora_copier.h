#pragma once

#include "trainables/trainables.h"

namespace gesso {

/// Keeps the `LoraCopies` of the layers in training, for a strategy that reads them.
class LoraCopier {
 public:
  LoraCopier() = default;
  /// The networks are loaded, and each of their adapters' tensors has a lasting gradient.
  LoraCopier(const std::vector<TrainedNetwork>& networks, const ReadsLoraCopies& strategy, bool bordered);

  /// After any change to the adapters, and before the layers run.
  void refresh() const { refresh_(); }
  int64_t widest_border() const { return widest_border_; }

 private:
  std::function<void()> refresh_ = [] {};
  int64_t widest_border_ = 0;
};

}  // namespace gesso
