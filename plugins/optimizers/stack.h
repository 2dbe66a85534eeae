#pragma once

#include <gesso/optimizer.h>

#include <span>

/// For the optimizers that do not work element by element.
namespace optimizers {

/// Parameters of one shape and rate, which are stepped as one tensor with a first axis more, so that a LoRA's thousand
/// small matrices do not each take their own launches. A shard, and a large tensor, is alone and is not copied.
class Stack {
 public:
  explicit Stack(const gesso::Parameter& first) : members_{first} {}

  const gesso::Parameter& first() const { return members_[0]; }
  bool takes(const gesso::Parameter& other);

  /// These two are in fp32, and may be overwritten.
  gesso::Tensor values() const;
  gesso::Tensor gradients() const;

  /// Only to be read.
  gesso::Tensor state(const std::string& name) const;
  /// Calls `change` on that state, and returns the result, which is only to be read.
  gesso::Tensor changed(const std::string& name, const std::function<void(const gesso::Tensor&)>& change) const;

  /// A bf16 parameter is rounded without bias.
  void set_values(const gesso::Tensor& values) const;

 private:
  std::vector<gesso::Parameter> members_;
};

std::vector<Stack> stacks_of(std::span<const gesso::Parameter> parameters);

/// The sum, or another norm, of each parameter's part of `x`, in a shape that broadcasts over `x`.
gesso::Tensor sum_of_each(const gesso::Tensor& x);
gesso::Tensor norm_of_each(const gesso::Tensor& x, double order = 2);

/// Of each whole parameter, from a tensor that has the shape of this rank's part of them.
gesso::Tensor root_mean_square(const gesso::Tensor& x, const gesso::Parameter& parameter, const gesso::Update& update);

/// Adafactor's running average of squares, which for a matrix is only a row and a column.
struct FactoredAverage {
  std::string prefix;  ///< of its names in the state

  gesso::TensorMap initial_state(const gesso::Tensor& value) const;
  /// Moves it that `share` of the way to `squares`. Returns tensors whose product is one over its root.
  gesso::Tensors inverse_roots(gesso::Tensor squares, double share, const Stack& stack,
                               const gesso::Update& update) const;
};

}  // namespace optimizers
