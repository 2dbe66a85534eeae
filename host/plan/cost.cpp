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

/// Attention's kernels get this much of the rate of products, unless more is known.
constexpr double attention_reach = 0.9;

}  // namespace

Speeds nominal_speeds(at::Device device) {
  Speeds speeds{.disk_bytes = 2e9, .blocks = 500};
  speeds.flops = speeds.encoder_flops = device.is_cpu() ? 1e11 : 6e13;
  speeds.attention_flops = attention_reach * speeds.flops;
  speeds.eight_bit_flops = device.is_cpu() ? 1e11 : 2e14;
  speeds.memory_bytes = device.is_cpu() ? 1e10 : 5e11;
  speeds.bus_bytes = speeds.peer_bytes = device.is_cpu() ? 5e9 : 1.2e10;
  return speeds;
}

Speeds card_speeds(const Card& card, at::ScalarType type, const std::string& format) {
  const double half = card.reach * card.half_flops;
  const auto in = [&](at::ScalarType one) { return one == at::kFloat ? 0.7 * card.fp32_flops : half; };
  const bool has_flash = card.capability >= 80 && type != at::kFloat;
  // The int8 kernel has the instructions of 8.0, with which the largest cards get no further than in 16 bits.
  const bool is_largest = card.capability == 90 || card.capability == 100;
  const double int8 = is_largest ? half : 0.8 * card.reach * card.int8_flops;
  Speeds speeds = nominal_speeds(at::kCUDA);
  speeds.flops = in(type);
  speeds.encoder_flops = in(type_for_encoders(type));
  speeds.attention_flops = speeds.flops * (!has_flash ? 0.5 : (is_largest ? 0.75 : attention_reach));
  speeds.eight_bit_flops = format == "fp8" ? 1.8 * half : int8;
  speeds.memory_bytes = 0.87 * card.memory_bytes;
  speeds.bus_bytes = 0.78 * card.bus_bytes;
  speeds.peer_bytes = (card.peer_bytes > card.bus_bytes ? 0.78 : 0.4) * card.peer_bytes;  // PCIe goes through the host
  return speeds;
}

BlockBytes block_bytes(const Plan& plan, const Network& denoiser, const MemorySettings& settings) {
  const Work& work = plan.forecast.work;
  const bool frozen = plan.config.is_frozen(Role::denoiser);
  const auto fetches = static_cast<double>(2 + evaluations_of(plan.config));
  const auto element =
      static_cast<double>(at::elementSize(frozen ? plan.execution.type : type_named(plan.config.train.weights)));
  const Format format = format_named(settings.quantize);
  const bool multiplies_codes = !plan.execution.traits.frozen_format.empty();
  BlockBytes bytes;
  bytes.stored = format == Format::plain ? (work.block_values - work.packed_values) * element + work.packed_bytes
                                         : work.block_values * (format == Format::nf4 ? 0.5625 : 1);
  bytes.widened = element * (format == Format::plain ? work.packed_values : (multiplies_codes ? 0 : work.block_values));
  for (const BlockState* block : swapped_blocks(denoiser, settings.swapped)) {
    double values = 0;
    for (const auto& weight : block->weights) values += static_cast<double>(c10::multiply_integers(weight->shape));
    bytes.swapped += bytes.stored * values / work.block_values;
    bytes.crossing += bytes.stored * values / work.block_values * (block->forward_only ? fetches - 1 : fetches);
  }
  return bytes;
}

bool streams_from_disk(const Plan& plan, const MemorySettings& settings) {
  return settings.swapped > 0 && settings.mapped && plan.config.is_frozen(Role::denoiser);
}

// A GPU computes while weights and activations travel, but the host has to launch every copy too.
double Transfers::step_with(double computing, bool on_gpu) const {
  return computing + beside - (on_gpu ? 0.7 * std::min(computing, beside) : 0) + waiting;
}

Transfers transfers(const Plan& plan, const MemorySettings& settings, const BlockBytes& bytes, double blocks,
                    const Speeds& speeds, double images) {
  const Work& work = plan.forecast.work;
  const bool frozen = plan.config.is_frozen(Role::denoiser);
  const auto fetches = static_cast<double>(2 + evaluations_of(plan.config));  // of each weight, in a micro-batch
  const double micro_batches = std::ceil(images / static_cast<double>(settings.micro_batch));
  const double checkpointed = static_cast<double>(settings.checkpointed) / blocks;
  const double selective = static_cast<double>(settings.selective) / blocks;
  const double own = 1 / static_cast<double>(plan.execution.sharding.ranks);
  Transfers seconds;

  // Each micro-batch reads every weight two or three times, and widening a quantised one writes it and reads it again.
  const double reads = fetches + checkpointed - selective + selective * work.selective_flops / work.forward.flops();
  seconds.reading = micro_batches * reads * (bytes.stored + 2 * bytes.widened) / speeds.memory_bytes;

  const double exchanged = micro_batches * (1 - own) * (fetches * bytes.stored + (frozen ? 0 : 4 * work.block_values));
  const double source = streams_from_disk(plan, settings) ? speeds.disk_bytes : speeds.bus_bytes;
  seconds.beside = micro_batches * own * bytes.crossing / source + exchanged / speeds.peer_bytes;
  if (settings.offload_activations)
    seconds.beside += 2 * images * (checkpointed + 1 / blocks) * work.input_bytes / speeds.bus_bytes;

  if (settings.optimizer_on_host)
    seconds.waiting +=
        (frozen ? 1 : own) * (2 * micro_batches * work.trained_bytes + 2 * work.optimizer_bytes) / speeds.bus_bytes;
  // Each offloaded tensor is copied and stepped by launches of its own, about a twentieth of a block's.
  if (settings.optimizer_on_host && plan.execution.on_gpu())
    seconds.waiting += static_cast<double>(work.trained_tensors) / 20 / speeds.blocks;
  if (!frozen) seconds.waiting += 2 * own * bytes.swapped / speeds.bus_bytes;
  return seconds;
}

double step_seconds(const Plan& plan, const Network& denoiser, const MemorySettings& settings, const Speeds& speeds) {
  const Work& work = plan.forecast.work;
  const auto images = static_cast<double>(plan.images_per_rank());
  const double micro_batches = std::ceil(images / static_cast<double>(settings.micro_batch));
  const auto blocks = static_cast<double>(std::max<size_t>(1, denoiser.blocks.size()));
  const double checkpointed = static_cast<double>(settings.checkpointed) / blocks;
  const Transfers moving = transfers(plan, settings, block_bytes(plan, denoiser, settings), blocks, speeds, images);

  // A selective block repeats only products.
  const double selective = static_cast<double>(settings.selective) / blocks;
  const double whole_passes = work.pass.flops() + (checkpointed - selective) * work.forward.flops();
  const Load traced = work.pass + work.forward;
  const double attention = whole_passes * traced.attention / traced.flops();
  const bool multiplies_codes = !plan.execution.traits.frozen_format.empty();
  const double arithmetic = attention / speeds.flops + (whole_passes - attention + selective * work.selective_flops) /
                                                           (multiplies_codes ? speeds.eight_bit_flops : speeds.flops);
  const double launching = micro_batches * blocks * (1 + checkpointed / 2) / speeds.blocks;
  return moving.step_with(images * arithmetic + moving.reading + launching, plan.execution.on_gpu());
}

Speeds measure_speeds(const Plan& plan) {
  const at::Device device = plan.execution.device.get();
  Speeds speeds = nominal_speeds(device);
  const int64_t side = device.is_cpu() ? 512 : 4096;
  const Tensor square = at::randn({1, side}).to(plan.execution.compute()).repeat({side, 1});
  speeds.flops = 2 * std::pow(side, 3) / plan.execution.device.seconds_for([&] { square.mm(square); });
  speeds.eight_bit_flops = speeds.encoder_flops = speeds.flops;
  speeds.attention_flops = attention_reach * speeds.flops;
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
  speeds.peer_bytes = speeds.bus_bytes;
  return speeds;
}

std::optional<Speeds> try_measuring_gpu(const Plan& plan) {
  try {
    plan.execution.device.activate(plan.execution.budgets.device);
    const Speeds speeds = measure_speeds(plan);
    plan.execution.device.release_unused();
    return speeds;
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    return std::nullopt;
  }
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
