#pragma once

#include "parallel/unit_traffic.h"

namespace gesso {

/// FSDP: gathers sharded weights when they are fetched, and sends their gradients to the ranks that own them.
///
/// The collectives of a micro-batch are a fixed list, and a fetch only says how far to go in it. So ranks stay in
/// step whatever their buckets and kernels, and one that has no images, or has failed, just runs through the rest.
/// Outside training, ranks tell each other what they need, since each may be doing something else.
class Sharder final : public Residence {
 public:
  using TakeGradient = std::function<void(const WeightState&, const Tensor&)>;

  /// It becomes the weights' residence. `take` gets this rank's rows of each gradient, once a micro-batch. That has so
  /// many `evaluations`, which are forwards without gradients, before its forward and backward.
  Sharder(std::vector<Unit> units, Group group, bool reshard, int64_t evaluations, at::Device device,
          TakeGradient take);

  Stored fetch(const WeightState& weight) override;
  Tensor whole_value(const WeightState& weight) override;

  void begin_micro_batch();
  /// They count from 0. Those that this rank leaves out are run through without computing.
  void begin_forward(int64_t number) { forward_ = number; }
  /// Runs what is left of the micro-batch that was begun, if any.
  void finish_micro_batch();

  /// Ends a time of fetching outside a micro-batch: helps the other ranks until none needs anything. All must call it.
  void serve();
  /// Frees what was fetched outside a micro-batch.
  void release();

 private:
  enum class Verb : uint8_t { gather, drop, reduce };
  struct Action {
    Verb verb;
    int64_t unit;
  };
  /// A request is a unit's index, or the number of units plus a weight's index for that weight's own values.
  static constexpr int64_t nothing = -1;

  void make_schedule(bool reshard, int64_t evaluations);
  void advance(size_t end);
  void reduce(const Unit& unit);
  void deliver();
  void drop_unless(const std::function<bool(int64_t)>& needed);
  Gathering start(int64_t request) const;
  /// One round. Returns whether any rank asked for something.
  bool ask(int64_t first, int64_t second);
  void ask_for_unit(int64_t unit);

  struct Position {
    int64_t unit = 0;
    size_t tensor = 0;  ///< among the unit's gathered tensors
  };

  std::vector<Unit> units_;
  Unit weights_;
  std::map<const WeightState*, Position> positions_;
  Group group_;
  at::Device device_;
  TakeGradient take_;

  std::vector<Action> schedule_;
  /// How many actions must have run, by unit: in each forward, and in backward.
  std::vector<std::vector<size_t>> before_forward_;
  std::vector<size_t> before_backward_;
  int64_t forward_ = 0;
  std::optional<size_t> done_;  ///< how many have, during a micro-batch
  std::map<int64_t, Gathering> present_;
  std::optional<Scattering> reducing_;
};

}  // namespace gesso
