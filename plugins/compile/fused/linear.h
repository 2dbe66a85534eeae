#pragma once

#include "fused.h"

/// What the versions of a linear layer have in common. All tensors here are matrices.
namespace fused {

/// The adapters' term of a product: low x factor. Both are undefined if there is none.
struct Addend {
  Tensor low, factor;

  Tensor added_to(const Tensor& y) const { return low.defined() ? y.addmm_(low, factor) : y; }
};

/// The two large products of a layer.
struct Products {
  std::function<Tensor(const Tensor& x, const Tensor& bias, const Addend& addend)> forward;
  /// `room` may be undefined. Otherwise it is contiguous, and the best place for the result.
  std::function<Tensor(const Tensor& gradient, const Addend& addend, const Tensor& room)> backward;
};

/// A way to run a layer's LoRAs beside those products. `x` and `gradient` come in their own shapes.
class Loras {
 public:
  /// `dx` is undefined unless wanted; `of_loras` has each down and up matrix's, or nothing if they were added in place.
  struct Gradients {
    Tensor dx;
    gesso::Tensors of_loras;
  };

  virtual ~Loras() = default;

  /// The result, and the input's low-rank images.
  virtual gesso::Tensors forward(const Tensor& x, const Tensor& bias, const Products& products) const = 0;
  virtual Gradients backward(const Tensor& gradient, const Tensor& x, const Tensor& low, const Products* for_dx,
                             const Tensor& room) const = 0;
};

/// It casts them at each call, and takes any number of them, or none.
std::shared_ptr<const Loras> separate_loras(const gesso::ops::Linear& op);
/// Null unless the host keeps copies of these.
std::shared_ptr<const Loras> copied_loras(const gesso::ops::Linear& op, const Settings& settings);

/// at::linear, by the fastest way.
Tensor library_product(const Tensor& x, const Tensor& weight, const Tensor& bias, const Settings& settings);

Tensor linear_with(const gesso::ops::Linear& op, const Products& products, const Settings& settings);

/// Up to this many, a product waits only for its weight, and 8-bit codes are multiplied as they are.
inline constexpr int64_t few_tokens = 16;
Tensor few_tokens_product(const Tensor& tokens, const gesso::Weight& weight, const Tensor& bias);

inline Tensor as_matrix(const Tensor& x) { return x.reshape({-1, x.size(-1)}); }

}  // namespace fused
