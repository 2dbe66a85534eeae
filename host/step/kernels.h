#pragma once

#include <gesso/runtime/op_table.h>

#include "memory/execution.h"

namespace gesso {

/// For the trials of its kernels.
FrozenLayers frozen_layers_of(const Strategy& strategy, const Platform& platform, const Options& options);

/// Activates those of the strategy's kernels that work on the platform, which must be active, but for `avoided`.
ActiveKernels start_kernels(const Platform& platform, const Chosen<Strategy>& strategy,
                            const std::vector<std::string>& avoided = {});

ActiveKernels start_device(const Execution& execution, const std::vector<std::string>& avoided = {});

}  // namespace gesso
