#pragma once

#include <gesso/scope.h>

#include <string>
#include <vector>

/// The layers that own weights. Each is a handle. Their names for the weights are PyTorch's: "weight" and "bias".
/// Linear layers and convolutions bring their input to the compute type, so a family need not know it.
namespace gesso {

struct LinearSite;

enum class Bias : bool { no, yes };

/// A linear layer. The host may attach an adapter to it.
class GESSO_API Linear {
 public:
  struct Part {
    std::string name;
    int64_t features = 0;
  };

  Linear(const Scope& scope, int64_t in, int64_t out, Bias bias = Bias::yes);

  /// One matrix that diffusers stores as several layers under `scope`, such as q, k and v. It takes one adapter.
  Linear(const Scope& scope, int64_t in, const std::vector<Part>& parts, Bias bias = Bias::yes);

  /// One that the model's files and its adapters hold as a 1x1 convolution. Since SDK 1.1.
  static Linear pointwise(const Scope& scope, int64_t in, int64_t out);

  Tensor operator()(const Tensor& x) const;

  /// The result cut into its parts, as views.
  Tensors parts(const Tensor& x) const;

 private:
  friend class Linears;
  std::shared_ptr<LinearSite> site_;
};

/// Linear layers without biases that take the same input. Each has its own matrix and its own adapter, and they run
/// as one product where they can.
class GESSO_API Linears {
 public:
  Linears(const Scope& scope, int64_t in, const std::vector<Linear::Part>& parts);
  Tensors operator()(const Tensor& x) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

struct Window {
  int64_t size = 3;
  int64_t stride = 1;
  int64_t padding = size / 2;
};

/// The host may attach an adapter to it.
class GESSO_API Conv2d {
 public:
  Conv2d(const Scope& scope, int64_t in, int64_t out, Window window = {});

  /// One whose files have only the first `stored_in` input channels. The others start as zeros. Since SDK 1.1.
  static Conv2d widened(const Scope& scope, int64_t stored_in, int64_t in, int64_t out);

  Tensor operator()(const Tensor& x) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

class GESSO_API LayerNorm {
 public:
  LayerNorm(const Scope& scope, int64_t width, double epsilon);
  Tensor operator()(const Tensor& x) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

class GESSO_API RmsNorm {
 public:
  RmsNorm(const Scope& scope, int64_t width, double epsilon);
  Tensor operator()(const Tensor& x) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

class GESSO_API GroupNorm {
 public:
  GroupNorm(const Scope& scope, int64_t groups, int64_t channels, double epsilon);
  Tensor operator()(const Tensor& x) const;
  Tensor then_silu(const Tensor& x) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

class GESSO_API Embedding {
 public:
  Embedding(const Scope& scope, int64_t entries, int64_t width);

  /// `ids` may be on the host.
  Tensor operator()(const Tensor& ids) const;

 private:
  friend struct EmbeddingTable;
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace gesso
