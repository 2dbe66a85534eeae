#pragma once

#include "memory/execution.h"
#include "memory/loaded.h"
#include "step/gradient_reducer.h"
#include "step/lora_copier.h"
#include "step/objective_pass.h"
#include "trainables/embeddings.h"
#include "trainables/trainables.h"

namespace gesso {

/// How many of the commonest buckets a runner may record.
inline constexpr size_t frequent_buckets = 16;

/// Whether weights, the optimizer's state or the EMA stay in RAM.
bool keeps_state_on_host(const Config& config, const Execution& execution);

/// The networks in training, loaded, with their adapters and their optimizer. The planner runs the same code on the
/// meta device.
class TrainingModel {
 public:
  TrainingModel(const Config& config, const Execution& execution, const OpenedModel& opened, World& world,
                at::Device device);
  ~TrainingModel();
  TrainingModel(const TrainingModel&) = delete;
  TrainingModel& operator=(const TrainingModel&) = delete;

  const Config& config() const { return config_; }
  const Execution& execution() const { return execution_; }
  World& world() const { return world_; }
  const World::Mesh& mesh() const { return mesh_; }
  OptimizerState& optimizer() { return *optimizer_; }
  const OptimizerState& optimizer() const { return *optimizer_; }

  /// Of the model's own weights that stay on the device.
  int64_t weight_bytes() const;

  /// The objective's loss under these options, without dropout.
  Loss forward(const Batch& batch, const Options& options);

  struct Turn {
    bool frequent = false;  ///< whether it is a full micro-batch in one of the commonest buckets
    bool last = false;      ///< of this rank's in the step
  };

  /// Adds the gradients of `factor` times the sum of the images' losses. Returns that sum.
  Tensor forward_backward(const Batch& batch, double factor, Turn turn);

  /// Like gradients, the objective's metrics are added up there, times `factor`. Undefined if it has none.
  const Tensor& metric_sums() const { return metric_sums_; }

  /// Ends a step's micro-batches, of which no rank has more than `most`, and sums all ranks' gradients. It may be
  /// called again after it has thrown.
  void reduce_gradients(int64_t most);

  /// After the optimizer, which had these rates for the trainables: `adapter.max_norm`, and new words' deviation.
  void limit_norms(const std::vector<double>& rates) const;

  /// After a change of kernels, which a runner may have recorded, or to free its memory.
  void renew_runner();

  /// As the optimizer's, for swapped and sharded weights too. All ranks call it, and `use` may differ between them.
  /// A helper adapter is off meanwhile, but in `forward`.
  void with_weights(Weights which, const std::function<void()>& use) const;
  /// Frees the weights that are on the device only in passing.
  void release_weights() const;

 private:
  void load(at::Device device);
  void load(Network& network, const std::vector<Unit>& sharded, at::Device device);
  void set_checkpointing(const Network& network, at::Device device) const;
  void copy_loras(const std::vector<TrainedNetwork>& networks);
  Loss loss_of(const Batch& batch, const Options& options);
  std::vector<Trained> list_trained(const std::vector<TrainedNetwork>& networks, at::Device device);
  /// Runs what may fetch weights outside a micro-batch.
  void on_demand(const std::function<void()>& use) const;

  const Config& config_;
  const Execution& execution_;
  const OpenedModel& opened_;
  World& world_;
  const World::Mesh& mesh_;
  std::map<const Network*, Loaded> loaded_;
  std::unique_ptr<Sharder> sharder_;
  std::map<const WeightState*, size_t> trained_index_;
  mutable AdapterControl adapters_, helper_;
  TrainedWords words_;
  Tensor metric_sums_;
  std::optional<OptimizerState> optimizer_;
  std::optional<GradientReducer> reducer_;
  LoraCopier lora_copier_;
  std::unique_ptr<PassRunner> runner_;
  int64_t micro_batches_begun_ = 0;
  bool overlapping_ = false;  ///< whether gradients leave for the other ranks as backward finishes them
};

}  // namespace gesso
