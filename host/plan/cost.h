#pragma once

#include "memory/cards.h"
#include "plan/plan.h"

namespace gesso {

/// Round figures for a CPU, and for a consumer's GPU.
Speeds nominal_speeds(at::Device device);

/// What a card of the table is taken to reach. `format` is that of its 8-bit products.
Speeds card_speeds(const Card& card, at::ScalarType type, const std::string& format);

/// The bytes of the denoiser's blocks under some memory settings.
struct BlockBytes {
  double stored = 0, swapped = 0;
  double crossing = 0;  ///< what comes to the device in a micro-batch
  double widened = 0;   ///< what quantised weights become each time that they are read
};

BlockBytes block_bytes(const Plan& plan, const Network& denoiser, const MemorySettings& settings);

/// Whether swapped blocks come from their files, and not from a copy in RAM.
bool streams_from_disk(const Plan& plan, const MemorySettings& settings);

/// The seconds that a step spends on moving data.
struct Transfers {
  double reading = 0;  ///< the weights, from the device's own memory
  double beside = 0;   ///< to and from the host and the other ranks, while a GPU can compute
  double waiting = 0;  ///< the same, while it cannot

  /// The whole step, if the device is busy for so long. That includes `reading`.
  double step_with(double computing, bool on_gpu) const;
};

/// For one rank's `images`.
Transfers transfers(const Plan& plan, const MemorySettings& settings, const BlockBytes& bytes, double blocks,
                    const Speeds& speeds, double images);

/// A step's seconds, as far as they tell memory settings apart. docs/memory.md states it.
double step_seconds(const Plan& plan, const Network& denoiser, const MemorySettings& settings, const Speeds& speeds);

/// Whether it takes time for more than launching its kernels.
inline bool is_worth_timing(const Work& work) { return work.pass.flops() >= 1e11; }
inline bool is_worth_timing(const Plan& plan) { return is_worth_timing(plan.forecast.work); }

/// With the rates of large products, and of a GPU's memory and uploads, as measured on the device. It must be active.
Speeds measure_speeds(const Plan& plan);

/// The same for a GPU that need not be active yet. Nothing if another program fills it.
std::optional<Speeds> try_measuring_gpu(const Plan& plan);

/// 8-bit products change the numbers, and on some cards gain nothing. The plan's kernels must be active.
void warn_of_slow_products(const Plan& plan);

}  // namespace gesso
