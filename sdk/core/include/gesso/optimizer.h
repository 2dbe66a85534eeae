#pragma once

#include <gesso/component.h>
#include <gesso/tensor.h>

#include <memory>

namespace gesso {

/// An optimizer at work on one group of parameters, which share a learning rate.
class GESSO_API Stepper {
 public:
  virtual ~Stepper() = default;

  /// Updates the parameters in place. There is one gradient for each, in their order. Autograd is off.
  virtual void step(const Tensors& gradients, double rate) = 0;

  /// All that must survive a resume. These are the live tensors: the host restores them by copying into them.
  virtual TensorMap state() = 0;
};

class GESSO_API Optimizer : public Component {
 public:
  virtual double default_rate() const = 0;

  /// Allocates all state now, on the parameters' device. The planner passes meta tensors to learn its size.
  virtual std::unique_ptr<Stepper> start(const Tensors& parameters, const Options& options) const = 0;
};

}  // namespace gesso
