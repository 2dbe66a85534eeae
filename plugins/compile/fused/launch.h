#pragma once

#include <variant>

#include "eight_bit_kernels.h"
#include "gate_kernels.h"
#include "norm_kernels.h"

namespace fused {

using RowKernel = std::variant<NormModulateForward, NormModulateBackward, NormRopeForward, NormRopeBackward,
                               RmsNormForward, RmsNormBackward, ActivateForward, ActivateBackward, GatedResidualForward,
                               GatedResidualBackward, QuantizeRows, RescaleRows>;

enum class Element : uint8_t { fp32, bf16, fp16 };

void launch_cpu(const RowKernel& kernel, Element element);

/// Queues the kernel on a cudaStream_t, and throws if the launch is refused.
void launch_cuda(const RowKernel& kernel, Element element, int device, void* stream);

}  // namespace fused
