#pragma once

#include <deque>

#include "adapter_tools/skeleton.h"
#include "adapter_tools/tools.h"
#include "trainables/placed_adapter.h"

namespace gesso {

/// What some adapters add to a model's weights. Each one's update is that which it makes alone.
class WeightChanges {
 public:
  /// Reads every layer once, so that a file which does not fit is an `Error` before anything is written.
  WeightChanges(const std::vector<WeightedFile>& files, const Skeleton& skeleton, const AdapterKinds& kinds);
  WeightChanges(const WeightChanges&) = delete;
  WeightChanges& operator=(const WeightChanges&) = delete;

  const std::deque<AdapterFile>& files() const { return files_; }

  /// By declared names, in fp32, for the weights that change. They are made when asked for, while this lives.
  LazyTensors of(const Network& network);

 private:
  Tensor sum_for(const WeightState& weight);

  std::deque<AdapterFile> files_;
  std::vector<std::pair<PlacedAdapter, double>> placed_;  ///< with their weights
  /// The last two, since the parts of a fused matrix lie on both sides of another in a folder's files.
  std::deque<std::pair<const WeightState*, Tensor>> recent_;
};

}  // namespace gesso
