#pragma once

#include <list>

#include "adapters/dropout.h"
#include "memory/loaded.h"
#include "plan/plan.h"
#include "train/batch.h"
#include "train/updater.h"

namespace gesso {

/// The networks in training, with their adapters, under the plan's levers. The planner runs the same code on the meta
/// device.
class Learner {
 public:
  Learner(const Plan& plan, const Pipeline& pipeline, at::Device device);
  ~Learner();
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;

  Updater& updater() { return *updater_; }
  const Updater& updater() const { return *updater_; }

  struct PassKind {
    bool frequent = false;  ///< whether it is a full pass in one of the commonest buckets
  };

  /// Runs a pass, and adds the gradients of `factor` times the sum of its pictures' losses. Returns that sum.
  Tensor accumulate(const Batch& batch, double factor, PassKind kind);

  /// As the updater's, for streamed weights too.
  void with_weights(Weights which, const std::function<void()>& use) const;
  /// Frees the weights that are on the device only in passing.
  void release_weights() const;

 private:
  void load(Network& network, at::Device device);
  Tensor run_pass(TensorMap inputs);

  const Plan& plan_;
  const Pipeline& pipeline_;
  std::list<Loaded> loaded_;
  Dropout dropout_;
  std::optional<Updater> updater_;
  std::unique_ptr<PassRunner> runner_;
};

}  // namespace gesso
