#pragma once

#include <list>

#include "memory/loaded.h"
#include "parallel/sharder.h"
#include "plan/plan.h"
#include "step/batch.h"
#include "step/gradient_reducer.h"
#include "trainables/dropout.h"

namespace gesso {

/// Whether weights, the optimizer's state or the EMA stay there.
bool keeps_state_on_host(const Plan& plan);

/// The networks in training, with their adapters, under the plan's levers. The planner runs the same code on the meta
/// device.
class TrainingModel {
 public:
  TrainingModel(const Plan& plan, const OpenedModel& opened, at::Device device);
  ~TrainingModel();
  TrainingModel(const TrainingModel&) = delete;
  TrainingModel& operator=(const TrainingModel&) = delete;

  OptimizerState& optimizer() { return *optimizer_; }
  const OptimizerState& optimizer() const { return *optimizer_; }

  const World::Mesh& mesh() const { return mesh_; }

  struct PassKind {
    bool frequent = false;  ///< whether it is a full pass in one of the commonest buckets
    bool last = false;      ///< of this rank's in the update
  };

  /// Runs a pass, and adds the gradients of `factor` times the sum of its images' losses. Returns that sum.
  Tensor accumulate(const Batch& batch, double factor, PassKind kind);

  /// After a step, for `adapter.max_norm`.
  void limit_adapter_norms() const;

  /// After a change of kernels, which a runner may have recorded.
  void renew_runner();

  /// Calls `run`, which makes this rank's passes of an update, and sums all ranks' gradients. No rank has more than
  /// `most_passes`. If it throws on one rank, it does on all.
  void find_gradients(int64_t most_micro_batches, const std::function<void()>& run);

  /// As the updater's, for streamed and sharded weights too. All ranks call it, and `use` may differ between them.
  void with_weights(Weights which, const std::function<void()>& use) const;
  /// Frees the weights that are on the device only in passing.
  void release_weights() const;

 private:
  void load(Network& network, at::Device device);
  std::vector<Trained> list_trained(const std::vector<Network*>& networks, at::Device device);
  /// Runs what may fetch weights outside a pass.
  void on_demand(const std::function<void()>& use) const;
  Tensor run_pass(TensorMap inputs);
  void catch_up(int64_t micro_batches);

  const Plan& plan_;
  const OpenedModel& opened_;
  std::shared_ptr<World> world_;
  const World::Mesh& mesh_;
  std::list<Loaded> loaded_;
  std::unique_ptr<Sharder> sharder_;
  std::map<const WeightState*, size_t> trained_index_;
  Dropout dropout_;
  std::optional<OptimizerState> optimizer_;
  std::optional<GradientReducer> reducer_;
  std::unique_ptr<PassRunner> runner_;
  int64_t micro_batches_begun_ = 0;
  bool overlapping_ = false;  ///< whether gradients leave for the other ranks as backward finishes them
};

}  // namespace gesso
