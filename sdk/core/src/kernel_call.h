#pragma once

#include <gesso/kernel.h>

namespace gesso {

struct ActiveKernel {
  Kernel kernel;
  std::map<Shape, bool> works;          ///< for the signatures that it has met
  bool taken = false, trained = false;  ///< whether it has taken a call, and one that records gradients
  bool set_aside = false;
};

/// One use of a kernel, which its backward remembers so that a failure there can be put down to it.
struct KernelCall {
  std::shared_ptr<ActiveKernel> active;  ///< null outside any kernel
  Shape signature;
  bool first = false;  ///< for this signature

  /// The one whose forward this thread is in.
  static KernelCall current();

  /// Throws `Repeat` if `run` fails through the kernel's fault.
  Tensors backward(const std::function<Tensors()>& run) const;
};

/// Whether the active strategy has any for this op.
bool has_kernels_for(std::string_view op);

}  // namespace gesso
