#pragma once

#include <gesso/layers.h>
#include <gesso/ops.h>

/// What lies behind the handles that plugins hold. Only the host sees it, so it may change in any release.
namespace gesso {

struct WeightState {
  /// One tensor in the files. Several are stacked by rows.
  struct Stored {
    std::string name;
    Shape shape;
  };

  std::vector<Stored> stored;
  Shape shape;
  bool is_buffer = false;
  /// Undefined until loaded. A weight in training is a leaf of its own type; a frozen one has the compute type.
  Tensor value;
  at::ScalarType compute_type = at::kFloat;
};

/// Changes what a linear layer computes.
class GESSO_API Adapter {
 public:
  virtual ~Adapter() = default;
  /// `base` is the layer as it is without an adapter.
  virtual Tensor apply(ops::Linear base) const = 0;
  /// All its values, in fp32.
  virtual TensorMap tensors() const = 0;
};

struct LinearSite {
  std::vector<Linear::Part> parts;  ///< named by their whole paths
  int64_t in = 0, out = 0;
  bool in_block = false;
  Weight weight, bias;
  std::shared_ptr<Adapter> adapter;
};

struct BlockState {
  std::string path, class_name;
  BlockBody body;
  std::vector<std::shared_ptr<WeightState>> weights;
  std::vector<std::shared_ptr<LinearSite>> linears;
  /// Keep only the inputs, and run the body again in backward.
  bool recompute = false;
};

struct Network {
  NetworkSpec spec;
  std::vector<std::shared_ptr<WeightState>> weights;
  std::vector<std::shared_ptr<LinearSite>> linears;
  std::vector<std::shared_ptr<BlockState>> blocks;
};

}  // namespace gesso
