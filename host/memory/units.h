#pragma once

#include <gesso/runtime/network.h>

#include <list>

namespace gesso {

/// Weights that come to the device a unit at a time. The unit in use is there, and the next is on its way: the one
/// after it in forward, and the one before it in backward. A weight announces its unit by being fetched, so this works
/// with and without gradient checkpointing, and a family need not know of it. Backward gets only the weights that it
/// has asked for before.
class Units : public Residence {
 public:
  using Unit = std::vector<WeightState*>;

  struct Block {
    Unit weights;
    bool forward_only = false;
  };

  Stored fetch(const WeightState& weight) final;
  Tensor whole_value(const WeightState& weight) final { return weight.value; }

  /// Frees all that is on the device. It must follow any change to the weights.
  void release();

 protected:
  struct Arrival {
    std::map<const WeightState*, Stored> tensors;
    std::function<void()> wait;  ///< empty once it has been called
  };

  /// In the order in which forward uses them.
  explicit Units(std::vector<Block> units);

  virtual Arrival bring(const Unit& weights) = 0;

 private:
  static void await(Arrival& arrival);
  void drop_unless(const std::function<bool(int64_t)>& needed);

  /// Starts those of the weights, which are of that unit, that have not been started.
  void start(int64_t unit, const Unit& weights);

  /// The one that backward needs after this one, or -1.
  int64_t before(int64_t unit) const;

  std::vector<Block> units_;
  std::vector<Unit> used_in_backward_;
  std::map<const WeightState*, int64_t> unit_of_;
  std::map<int64_t, std::list<Arrival>> present_;
};

}  // namespace gesso
