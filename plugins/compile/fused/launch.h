#pragma once

#include <variant>

#include "row_kernels.h"

namespace fused {

using RowKernel = std::variant<NormModulateForward, NormModulateBackward, NormRopeForward, NormRopeBackward,
                               GatedResidualForward, GatedResidualBackward>;

enum class Element : uint8_t { fp32, bf16, fp16 };

void launch_cpu(const RowKernel& kernel, Element element);

/// Queues the kernel on a cudaStream_t, and throws if the launch is refused.
void launch_cuda(const RowKernel& kernel, Element element, int device, void* stream);

}  // namespace fused
