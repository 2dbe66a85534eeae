#include "plan/cost.h"

#include <gesso/log.h>
#include <gesso/runtime/fast_path_log.h>

#include "memory/loaded.h"
#include "memory/quantized_file.h"
#include "memory/transfer.h"
#include "step/objective_pass.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

/// Bytes read and written in a second, between buffers that no card's cache holds.
double copying_rate(const Device& gpu) {
  constexpr int64_t bytes = 96 << 20;
  const Tensor buffers = at::empty({2, bytes}, at::device(gpu.get()).dtype(at::kByte));
  return 2 * bytes / gpu.seconds_for([&] { buffers[0].copy_(buffers[1]); });
}

}  // namespace

Speeds nominal_speeds(at::Device device) {
  Speeds speeds{.disk_bytes = 2e9, .blocks = 500};
  speeds.flops = device.is_cpu() ? 1e11 : 6e13;
  speeds.eight_bit_flops = device.is_cpu() ? 1e11 : 2e14;
  speeds.memory_bytes = device.is_cpu() ? 1e10 : 5e11;
  speeds.bus_bytes = device.is_cpu() ? 5e9 : 1.2e10;
  return speeds;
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
  double swapped = 0;
  double swapped_crossings = 0;
  for (const BlockState* block : swapped_blocks(denoiser, settings.swapped)) {
    double values = 0;
    for (const auto& weight : block->weights) values += static_cast<double>(c10::multiply_integers(weight->shape));
    swapped += stored * values / work.block_values;
    swapped_crossings += stored * values / work.block_values * (block->forward_only ? fetches - 1 : fetches);
  }
  const bool from_disk = settings.mapped && frozen;
  const double own = 1 / static_cast<double>(plan.execution.sharding.ranks);
  const double exchanged = micro_batches * (1 - own) * (fetches * stored + (frozen ? 0 : 4 * work.block_values));
  const double swapping = micro_batches * own * swapped_crossings / (from_disk ? speeds.disk_bytes : speeds.bus_bytes) +
                          exchanged / speeds.bus_bytes;

  // A selective block repeats only products.
  const double selective = static_cast<double>(settings.selective) / blocks;
  const double whole_passes = work.flops + (checkpointed - selective) * work.forward_flops;
  const double attention = work.attention_share * whole_passes;
  const bool multiplies_codes = !plan.execution.traits.frozen_format.empty();
  const double arithmetic = attention / speeds.flops + (whole_passes - attention + selective * work.selective_flops) /
                                                           (multiplies_codes ? speeds.eight_bit_flops : speeds.flops);
  // Each micro-batch reads every weight two or three times, and widening a quantised one writes it and reads it again.
  const double widened = format == Format::plain ? work.packed_values : (multiplies_codes ? 0 : work.block_values);
  const double reads = fetches + checkpointed - selective + selective * work.selective_flops / work.forward_flops;
  const double computing = images * arithmetic +
                           micro_batches * reads * (stored + 2 * widened * element) / speeds.memory_bytes +
                           micro_batches * blocks * (1 + checkpointed / 2) / speeds.blocks;

  const double offloading =
      settings.offload_activations ? 2 * images * (checkpointed + 1 / blocks) * work.input_bytes / speeds.bus_bytes : 0;
  double waiting = 0;
  if (settings.optimizer_on_host)
    waiting +=
        (frozen ? 1 : own) * (2 * micro_batches * work.trained_bytes + 2 * work.optimizer_bytes) / speeds.bus_bytes;
  // Each offloaded tensor is copied and stepped by launches of its own, about a twentieth of a block's.
  if (settings.optimizer_on_host && plan.execution.on_gpu())
    waiting += static_cast<double>(work.trained_tensors) / 20 / speeds.blocks;
  if (!frozen) waiting += 2 * own * swapped / speeds.bus_bytes;

  // A GPU computes while weights and activations travel, but the host has to launch every copy too.
  const double overlapped = plan.execution.on_gpu() ? 0.7 * std::min(computing, swapping + offloading) : 0;
  return computing + swapping + offloading - overlapped + waiting;
}

Speeds measure_speeds(const Plan& plan) {
  const at::Device device = plan.execution.device.get();
  Speeds speeds = nominal_speeds(device);
  const int64_t side = device.is_cpu() ? 512 : 4096;
  const Tensor square = at::randn({1, side}).to(plan.execution.compute()).repeat({side, 1});
  speeds.flops = 2 * std::pow(side, 3) / plan.execution.device.seconds_for([&] { square.mm(square); });
  speeds.eight_bit_flops = speeds.flops;
  if (device.is_cpu()) return speeds;
  if (!plan.execution.traits.frozen_format.empty()) {
    const Tensor codes = square.to(at::kChar);
    speeds.eight_bit_flops =
        2 * std::pow(side, 3) / plan.execution.device.seconds_for([&] { at::_int_mm(codes, codes.t()); });
  }
  speeds.memory_bytes = copying_rate(plan.execution.device);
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
                     ". To save VRAM alone, set memory.quantize = \"", format == Format::fp8 ? "fp8" : "int8",
                     "\" in place of the [compile] option that asks for such products."));
  }
}

}  // namespace gesso
