#pragma once

#include "parallel/group.h"
#include "parallel/sharding.h"

/// One collective for a whole unit: its tensors' shards side by side, each padded to the largest rank's.
namespace gesso {

/// Whole tensors on their way from all ranks' shards.
class Gathering {
 public:
  struct Shard {
    Tensor rows;  ///< on the device or the host
    Rows place;
    at::ScalarType type = at::kFloat;  ///< in which it travels and arrives
  };

  Gathering(std::vector<Shard> shards, const Group& group, at::Device device);

  /// In the order of the shards.
  const Tensors& result();
  /// It must be called, or `result`, before this is destroyed.
  void await();

 private:
  std::vector<Shard> shards_;
  Tensor arrived_;  ///< bytes, a row for each rank
  Group::Wait wait_;
  Tensors whole_;
};

/// A unit's weights as they compute: their values, each followed by its scales if it has any.
Gathering gather_weights(const Unit& unit, const Group& group, at::Device device);

/// Each rank's rows of a unit's gradients, summed in fp32, on their way.
class Scattering {
 public:
  /// Takes the gradients from the weights' leaves. A leaf without one adds nothing.
  Scattering(Unit trained, const Group& group, at::Device device);

  void deliver(const std::function<void(const WeightState&, const Tensor&)>& take);

 private:
  Unit trained_;
  Group group_;
  Tensor summed_;
  Group::Wait wait_;
};

}  // namespace gesso
