#pragma once

#include <gesso/optimizer.h>

#include "model/pipeline.h"
#include "train/batch.h"

namespace gesso {

/// The networks in training: their weights, what of them is trained, and the optimizer. The planner runs the same code
/// on meta tensors.
class Learner {
 public:
  Learner(const Config& config, const Pipeline& pipeline, at::TensorOptions compute, bool recompute);
  ~Learner();
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;

  const TensorMap& trained() const { return trained_; }
  TensorMap optimizer_state() const;

  /// Runs a pass and adds to the gradients. Returns the pass's share of the mean loss of the update's pictures.
  Tensor accumulate(const Batch& batch, int64_t pictures_in_update);

  /// Scales the gradients down to `max_norm` unless that is 0, and returns their norm from before.
  Tensor clip(double max_norm);

  /// Applies the gradients, and frees them.
  void step(double denoiser_rate, double text_encoder_rate);

 private:
  /// One network's trained tensors.
  struct Group {
    const Network* network;
    Tensors parameters;
    std::unique_ptr<Stepper> stepper;
  };

  void add_group(const Network& network, const Config& config);

  const Pipeline& pipeline_;
  std::vector<Loaded> loaded_;
  TensorMap trained_;
  std::vector<Group> groups_;
};

}  // namespace gesso
