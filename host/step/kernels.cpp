#include "step/kernels.h"

#include "memory/quantized_file.h"

namespace gesso {

ActiveKernels start_kernels(const Platform& platform, const Chosen<Strategy>& strategy,
                            const std::vector<std::string>& avoided) {
  std::vector<Kernel> kernels = strategy.component->kernels(platform, strategy.options);
  std::erase_if(kernels, [&](const Kernel& kernel) { return std::ranges::count(avoided, name_of(kernel)) > 0; });
  const std::string format = strategy.component->traits(platform, strategy.options).frozen_format;
  return ActiveKernels(trusted_kernels(std::move(kernels), at::device(platform.device).dtype(platform.type),
                                       format.empty() ? Format::plain : format_named(format)));
}

ActiveKernels start_device(const Execution& execution, const std::vector<std::string>& avoided) {
  execution.device.activate(execution.budgets.device);
  if (execution.deterministic) make_deterministic();
  return start_kernels(execution.platform(), execution.strategy, avoided);
}

}  // namespace gesso
