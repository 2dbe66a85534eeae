#pragma once

#include <deque>

#include "step/optimizer_state.h"

namespace gesso {

/// DDP: sums the gradients of the tensors that several ranks hold, once a step, in fp32 buckets or as one buffer. Every
/// rank has divided its loss by the whole step's images, so the sum is the mean.
class GradientReducer {
 public:
  GradientReducer(OptimizerState& optimizer, const World::Mesh& mesh);

  /// In a step's last micro-batch: starts each bucket as soon as it and those before it are full.
  void arrived(size_t trained);
  /// Runs the buckets that are left, and waits for all. It may be called again after it has thrown.
  void finish();

 private:
  struct Bucket {
    const Group* group = nullptr;
    std::vector<size_t> members;
    int64_t values = 0;
    size_t arrived = 0;
  };
  struct Running {
    const Bucket* bucket;
    Tensor flat;
    Group::Wait wait;
  };

  void start_next();
  void finish_oldest();

  OptimizerState& optimizer_;
  const Group& all_;
  std::vector<Bucket> buckets_;
  std::map<size_t, size_t> bucket_of_;
  size_t started_ = 0;
  std::deque<Running> running_;
};

}  // namespace gesso
