#pragma once

#include "plan/plan.h"

namespace gesso {

/// What a device gets done in a second.
struct Speeds {
  double flops = 0;
  double memory_bytes = 0, bus_bytes = 0, disk_bytes = 0;
  double blocks = 0;  ///< whose kernels the host can launch
};

/// Round figures for a CPU, and for a consumer's GPU. They only have to rank plans.
Speeds nominal_speeds(at::Device device);

/// An estimate of an update's seconds. docs/memory.md states it.
double update_seconds(const Plan& plan, const Network& denoiser, const Levers& levers, const Speeds& speeds);

/// The FLOPs in a second of a large product on the active device.
double measure_flops(at::TensorOptions compute);

}  // namespace gesso
