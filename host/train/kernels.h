#pragma once

#include <gesso/runtime/op_table.h>
#include <gesso/strategy.h>

#include "config/config.h"
#include "memory/device.h"

namespace gesso {

/// Readies the device, and activates those of the strategy's kernels that work on it.
inline ActiveKernels start_device(const Device& device, at::ScalarType type, const Chosen<Strategy>& strategy) {
  device.activate();
  return ActiveKernels(trusted_kernels(strategy.component->kernels(device.get().type(), strategy.options),
                                       at::device(device.get()).dtype(type)));
}

}  // namespace gesso
