#pragma once

#include <gesso/component.h>
#include <gesso/kernel.h>

#include <vector>

namespace gesso {

/// A compile strategy: faster versions of ops.
class GESSO_API Strategy : public Component {
 public:
  /// `compile.name = "auto"` takes the strategy with the highest priority. Plain ATen is 0.
  virtual int priority() const = 0;

  /// The kernels for that kind of device, the best first where an op has several. The planner runs them on meta
  /// tensors too, where they must allocate as they would on the device and compute nothing.
  virtual std::vector<Kernel> kernels(at::DeviceType device, const Options& options) const = 0;
};

}  // namespace gesso
