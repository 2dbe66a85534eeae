#pragma once

#include "adapters/dropout.h"
#include "model/pipeline.h"
#include "train/batch.h"
#include "train/updater.h"

namespace gesso {

/// The networks in training, with their adapters. The planner runs the same code on meta tensors.
class Learner {
 public:
  Learner(const Config& config, const Pipeline& pipeline, at::TensorOptions compute, bool recompute);
  ~Learner();
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;

  const Updater& updater() const { return *updater_; }

  /// Runs a pass, and adds the gradients of `factor` times the sum of its pictures' losses. Returns that sum.
  Tensor accumulate(const Batch& batch, double factor);

 private:
  const Config& config_;
  const Pipeline& pipeline_;
  std::vector<Loaded> loaded_;
  Dropout dropout_;
  std::optional<Updater> updater_;
};

}  // namespace gesso
