#pragma once

#include "stack.h"

namespace optimizers {

/// Schedule-free Prodigy's estimate d for some parameters, from how far their state "fast" has come. It looks at every
/// eleventh value only.
class Distance {
 public:
  static gesso::TensorMap initial_state(const gesso::Tensor& value, const gesso::Options& options);

  /// Its names among the update's numbers start with `prefix`. The update and the options must outlive it.
  Distance(std::string prefix, const gesso::Update& update, const gesso::Options& options);

  double d() const { return d_; }

  /// Before the stack is stepped.
  void observe(const Stack& stack, const gesso::Tensor& gradients, const gesso::Tensor& fast);

  /// Writes the next step's estimates into the update's numbers. It waits for the device once.
  static void move_on(const std::vector<Distance>& all);

 private:
  gesso::Tensor speed(const Stack& stack, const gesso::Tensor& way, const gesso::Tensor& progress) const;
  void move_on(double term, double denominator) const;

  std::string prefix_;
  const gesso::Update& update_;
  const gesso::Options& options_;
  double d_;
  double weight_;       ///< of this step in the sums
  gesso::Tensor sums_;  ///< this step's term of the numerator, without its weight, and the denominator
};

}  // namespace optimizers
