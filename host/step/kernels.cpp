#include "step/kernels.h"

#include <gesso/log.h>
#include <gesso/runtime/fast_path_log.h>

#include "memory/quantized_file.h"
#include "plan/cost.h"
#include "util/text.h"

namespace gesso {

ActiveKernels start_kernels(const Platform& platform, const Chosen<Strategy>& strategy,
                            const std::vector<std::string>& avoided) {
  std::vector<Kernel> kernels = strategy.component->kernels(platform, strategy.options);
  std::erase_if(kernels, [&](const Kernel& kernel) { return std::ranges::count(avoided, name_of(kernel)) > 0; });
  const std::string format = strategy.component->traits(platform, strategy.options).frozen_format;
  return ActiveKernels(trusted_kernels(std::move(kernels), at::device(platform.device).dtype(platform.type),
                                       format.empty() ? Format::plain : format_named(format)));
}

ActiveKernels start_device(const Plan& plan, const std::vector<std::string>& avoided) {
  plan.device.activate(plan.budgets.device);
  if (plan.config.train.deterministic) make_deterministic();
  return start_kernels(plan.platform(), plan.strategy, avoided);
}

void warn_of_slow_products(const Plan& plan) {
  if (plan.traits.frozen_format.empty() || !plan.device.get().is_cuda() || !is_worth_timing(plan)) return;
  const at::NoGradGuard no_grad;
  const fast_path::Unnoted no_part_of_the_run;
  const Shape shape{3072, 3072};
  const Tensor x = at::randn({1, shape[1]}).to(plan.compute()).repeat({shape[0], 1});
  const auto seconds_with = [&](Format format, const Stored& stored) {
    const Weight weight(std::make_shared<WeightState>(WeightState{
        .shape = shape, .value = stored.values, .compute_type = plan.type, .format = format, .scales = stored.scales}));
    return plan.device.seconds_for([&] { ops::run(ops::Linear{.x = x, .weight = weight}); });
  };
  const Format format = format_named(plan.traits.frozen_format);
  const Stored narrow = empty_quantized(shape, format, plan.device.get());
  narrow.values.copy_(x[0].expand(shape));
  narrow.scales.fill_(1);
  if (const double ratio = seconds_with(format, narrow) / seconds_with(Format::plain, {x}); ratio > 1) {
    log::warn(concat("On this GPU a product in ", plan.traits.frozen_format, " takes ", with_digits(ratio, 3),
                     " times as long as one in ", name_of(plan.type), ". To save VRAM alone, set memory.quantize = \"",
                     plan.traits.frozen_format, "\" in place of the [compile] option that asks for such products."));
  }
}

}  // namespace gesso
