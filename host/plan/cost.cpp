#include "plan/cost.h"

#include "memory/quantized_file.h"
#include "memory/transfer.h"
#include "util/system.h"

namespace gesso {

Speeds nominal_speeds(at::Device device) {
  if (device.is_cpu()) return {.flops = 1e11, .memory_bytes = 1e10, .bus_bytes = 5e9, .disk_bytes = 2e9, .blocks = 500};
  return {.flops = 6e13, .memory_bytes = 5e11, .bus_bytes = 1.2e10, .disk_bytes = 2e9, .blocks = 500};
}

double step_seconds(const Plan& plan, const Network& denoiser, const MemorySettings& settings, const Speeds& speeds) {
  const Work& work = plan.work;
  const auto images = static_cast<double>(plan.images_per_rank());
  const double micro_batches = std::ceil(images / static_cast<double>(settings.micro_batch));
  const auto blocks = static_cast<double>(std::max<size_t>(1, denoiser.blocks.size()));
  const double checkpointed = static_cast<double>(settings.checkpointed) / blocks;
  const auto element =
      static_cast<double>(at::elementSize(plan.config.adapter ? plan.type : type_named(plan.config.train.weights)));
  const Format format = format_named(settings.quantize);

  const double stored = format == Format::plain ? (work.block_values - work.packed_values) * element + work.packed_bytes
                                                : work.block_values * (format == Format::nf4 ? 0.5625 : 1);
  const double swapped = stored * static_cast<double>(settings.swapped) / blocks;
  const bool from_disk = settings.mapped && plan.config.adapter;
  const double own = 1 / static_cast<double>(plan.sharding.ranks);
  const double exchanged = micro_batches * (1 - own) * (2 * stored + (plan.config.adapter ? 0 : 4 * work.block_values));
  const double swapping = 2 * micro_batches * own * swapped / (from_disk ? speeds.disk_bytes : speeds.bus_bytes) +
                          exchanged / speeds.bus_bytes;

  // Each pass reads every weight two or three times, and widening a quantised one touches it three times more.
  const double widened = format == Format::plain ? work.packed_values : work.block_values;
  const double weight_traffic = micro_batches * (2 + checkpointed) * (work.block_values + 3 * widened) * element;
  const double computing = images * (work.flops + checkpointed * work.forward_flops) / speeds.flops +
                           weight_traffic / speeds.memory_bytes +
                           micro_batches * blocks * (1 + checkpointed / 2) / speeds.blocks;

  double waiting =
      settings.offload_activations ? 2 * images * (checkpointed + 1 / blocks) * work.input_bytes / speeds.bus_bytes : 0;
  if (settings.optimizer_on_host)
    waiting += (plan.config.adapter ? 1 : own) * (2 * micro_batches * work.trained_bytes + 2 * work.optimizer_bytes) /
               speeds.bus_bytes;
  if (!plan.config.adapter) waiting += 2 * own * swapped / speeds.bus_bytes;

  // A GPU computes while weights arrive, but the host has to launch every copy too.
  const double overlapped = plan.device.get().is_cuda() ? 0.7 * std::min(computing, swapping) : 0;
  return computing + swapping - overlapped + waiting;
}

Speeds measure_speeds(const Plan& plan) {
  const at::Device device = plan.device.get();
  Speeds speeds = nominal_speeds(device);
  const int64_t side = device.is_cpu() ? 512 : 4096;
  const Tensor square = at::randn({1, side}).to(plan.compute()).repeat({side, 1});
  speeds.flops = 2 * std::pow(side, 3) / plan.device.seconds_for([&] { square.mm(square); });
  if (device.is_cpu()) return speeds;
  // WSL2 pins this much, but not a model.
  const Tensor home =
      under_wsl() ? at::zeros(square.sizes(), plan.type) : host_empty(square.sizes(), plan.type, device);
  speeds.bus_bytes =
      static_cast<double>(home.nbytes()) / plan.device.seconds_for([&] { square.copy_(home, /*non_blocking=*/true); });
  return speeds;
}

}  // namespace gesso
