#include "step/kernels.h"

#include "memory/quantized_file.h"

namespace gesso {

FrozenLayers frozen_layers_of(const Strategy& strategy, const Platform& platform, const Options& options) {
  const std::string format = strategy.traits(platform, options).frozen_format;
  return {.format = format.empty() ? Format::plain : format_named(format),
          .lora_copies = platform.device.is_cuda() && strategy.extension(ReadsLoraCopies::name) != nullptr};
}

ActiveKernels start_kernels(const Platform& platform, const Chosen<Strategy>& strategy,
                            const std::vector<std::string>& avoided) {
  std::vector<Kernel> kernels = strategy.component->kernels(platform, strategy.options);
  std::erase_if(kernels, [&](const Kernel& kernel) { return std::ranges::count(avoided, name_of(kernel)) > 0; });
  return ActiveKernels(trusted_kernels(std::move(kernels), at::device(platform.device).dtype(platform.type),
                                       frozen_layers_of(*strategy.component, platform, strategy.options)));
}

ActiveKernels start_device(const Execution& execution, const std::vector<std::string>& avoided) {
  execution.device.activate(execution.budgets.device);
  if (execution.deterministic) make_deterministic();
  return start_kernels(execution.platform(), execution.strategy, avoided);
}

}  // namespace gesso
