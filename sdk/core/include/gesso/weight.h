#pragma once

#include <gesso/api.h>
#include <gesso/tensor.h>

#include <memory>

namespace gesso {

struct LoraCopies;
struct WeightState;

/// A handle to a weight. The host decides where its values live, so keep the handle and never the tensor.
/// A default-constructed handle stands for a weight that a layer does not have.
class GESSO_API Weight {
 public:
  Weight() = default;
  explicit Weight(std::shared_ptr<WeightState> state) : state_(std::move(state)) {}

  explicit operator bool() const { return state_ != nullptr; }

  /// The values on the device, in the compute type; undefined for an empty handle. Call it in each forward pass, and
  /// only read them. If the weight is being trained, gradients flow back through the result.
  Tensor get() const;

  /// How a frozen matrix is stored if that is in 8 bits: int8 or fp8 codes, and an fp32 scale for each row, [rows, 1].
  /// Otherwise both are undefined.
  std::pair<Tensor, Tensor> eight_bit() const;

  /// It lives as long as the handle. This, `type` and `eight_bit` need a handle that is not empty.
  const Shape& shape() const;
  /// The compute type.
  at::ScalarType type() const;
  bool trainable() const;

  // Since SDK 1.1. These fetch nothing, and need a handle that is not empty.

  bool is_eight_bit() const;
  /// Defined if each run of so many columns was multiplied by this symmetric, orthogonal matrix before it was rounded
  /// to 8 bits. Only a strategy whose `frozen_format` is "int8-rotated" meets one.
  Tensor rotation(at::Device device) const;
  /// Null if the host keeps none. They live as long as the layer's adapters.
  const LoraCopies* lora_copies() const;

 private:
  std::shared_ptr<WeightState> state_;
};

}  // namespace gesso
