#pragma once

#include "plan/plan.h"

namespace gesso {

/// Round figures for a CPU, and for a consumer's GPU. They only have to rank plans.
Speeds nominal_speeds(at::Device device);

/// An estimate of a step's seconds. docs/memory.md states it.
double step_seconds(const Plan& plan, const Network& denoiser, const MemorySettings& settings, const Speeds& speeds);

/// Whether it takes time for more than launching its kernels.
inline bool is_worth_timing(const Plan& plan) { return plan.forecast.work.flops >= 1e11; }

/// With the rates of large products, and of a GPU's memory and uploads, as measured on the device. It must be active.
Speeds measure_speeds(const Plan& plan);

/// 8-bit products change the numbers, and on some cards gain nothing. The plan's kernels must be active.
void warn_of_slow_products(const Plan& plan);

}  // namespace gesso
