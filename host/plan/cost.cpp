#include "plan/cost.h"

#include <gesso/log.h>
#include <gesso/runtime/fast_path_log.h>

#include "memory/quantized_file.h"
#include "memory/transfer.h"
#include "step/objective_pass.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {

Speeds nominal_speeds(at::Device device) {
  if (device.is_cpu()) return {.flops = 1e11, .memory_bytes = 1e10, .bus_bytes = 5e9, .disk_bytes = 2e9, .blocks = 500};
  return {.flops = 6e13, .memory_bytes = 5e11, .bus_bytes = 1.2e10, .disk_bytes = 2e9, .blocks = 500};
}

double step_seconds(const Plan& plan, const Network& denoiser, const MemorySettings& settings, const Speeds& speeds) {
  const Work& work = plan.forecast.work;
  const bool frozen = plan.config.is_frozen(Role::denoiser);
  const auto fetches = static_cast<double>(2 + evaluations_of(plan.config));  // of each weight, in a micro-batch
  const auto images = static_cast<double>(plan.images_per_rank());
  const double micro_batches = std::ceil(images / static_cast<double>(settings.micro_batch));
  const auto blocks = static_cast<double>(std::max<size_t>(1, denoiser.blocks.size()));
  const double checkpointed = static_cast<double>(settings.checkpointed) / blocks;
  const auto element =
      static_cast<double>(at::elementSize(frozen ? plan.execution.type : type_named(plan.config.train.weights)));
  const Format format = format_named(settings.quantize);

  const double stored = format == Format::plain ? (work.block_values - work.packed_values) * element + work.packed_bytes
                                                : work.block_values * (format == Format::nf4 ? 0.5625 : 1);
  const double swapped = stored * static_cast<double>(settings.swapped) / blocks;
  const bool from_disk = settings.mapped && frozen;
  const double own = 1 / static_cast<double>(plan.execution.sharding.ranks);
  const double exchanged = micro_batches * (1 - own) * (fetches * stored + (frozen ? 0 : 4 * work.block_values));
  const double swapping = fetches * micro_batches * own * swapped / (from_disk ? speeds.disk_bytes : speeds.bus_bytes) +
                          exchanged / speeds.bus_bytes;

  // Each micro-batch reads every weight two or three times, and widening a quantised one touches it three times more.
  const double widened = format == Format::plain ? work.packed_values : work.block_values;
  const double weight_traffic = micro_batches * (fetches + checkpointed) * (work.block_values + 3 * widened) * element;
  const double computing = images * (work.flops + checkpointed * work.forward_flops) / speeds.flops +
                           weight_traffic / speeds.memory_bytes +
                           micro_batches * blocks * (1 + checkpointed / 2) / speeds.blocks;

  double waiting =
      settings.offload_activations ? 2 * images * (checkpointed + 1 / blocks) * work.input_bytes / speeds.bus_bytes : 0;
  if (settings.optimizer_on_host)
    waiting +=
        (frozen ? 1 : own) * (2 * micro_batches * work.trained_bytes + 2 * work.optimizer_bytes) / speeds.bus_bytes;
  if (!frozen) waiting += 2 * own * swapped / speeds.bus_bytes;

  // A GPU computes while weights arrive, but the host has to launch every copy too.
  const double overlapped = plan.execution.on_gpu() ? 0.7 * std::min(computing, swapping) : 0;
  return computing + swapping - overlapped + waiting;
}

Speeds measure_speeds(const Plan& plan) {
  const at::Device device = plan.execution.device.get();
  Speeds speeds = nominal_speeds(device);
  const int64_t side = device.is_cpu() ? 512 : 4096;
  const Tensor square = at::randn({1, side}).to(plan.execution.compute()).repeat({side, 1});
  speeds.flops = 2 * std::pow(side, 3) / plan.execution.device.seconds_for([&] { square.mm(square); });
  if (device.is_cpu()) return speeds;
  // WSL2 pins this much, but not a model.
  const Tensor home = under_wsl() ? at::zeros(square.sizes(), plan.execution.type)
                                  : host_empty(square.sizes(), plan.execution.type, device);
  speeds.bus_bytes = static_cast<double>(home.nbytes()) /
                     plan.execution.device.seconds_for([&] { square.copy_(home, /*non_blocking=*/true); });
  return speeds;
}

void warn_of_slow_products(const Plan& plan) {
  if (plan.execution.traits.frozen_format.empty() || !plan.execution.on_gpu() || !is_worth_timing(plan)) return;
  const at::NoGradGuard no_grad;
  const fast_path::Unnoted no_part_of_the_run;
  const Shape shape{3072, 3072};
  const Tensor x = at::randn({1, shape[1]}).to(plan.execution.compute()).repeat({shape[0], 1});
  const auto seconds_with = [&](Format format, const Stored& stored) {
    const Weight weight(std::make_shared<WeightState>(WeightState{.shape = shape,
                                                                  .value = stored.values,
                                                                  .compute_type = plan.execution.type,
                                                                  .format = format,
                                                                  .scales = stored.scales}));
    return plan.execution.device.seconds_for([&] { ops::run(ops::Linear{.x = x, .weight = weight}); });
  };
  const Format format = format_named(plan.execution.traits.frozen_format);
  const Stored narrow = empty_quantized(shape, format, plan.execution.device.get());
  narrow.values.copy_(x[0].expand(shape));
  narrow.scales.fill_(1);
  if (const double ratio = seconds_with(format, narrow) / seconds_with(Format::plain, {x}); ratio > 1) {
    log::warn(concat("On this GPU a product in ", plan.execution.traits.frozen_format, " takes ", with_digits(ratio, 3),
                     " times as long as one in ", name_of(plan.execution.type),
                     ". To save VRAM alone, set memory.quantize = \"", plan.execution.traits.frozen_format,
                     "\" in place of the [compile] option that asks for such products."));
  }
}

}  // namespace gesso
