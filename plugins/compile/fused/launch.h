#pragma once

#include <variant>

#include "element.h"
#include "gate_kernels.h"
#include "group_norm_kernels.h"
#include "half_kernels.h"
#include "norm_kernels.h"
#include "widening_kernels.h"

namespace fused {

using RowKernel =
    std::variant<NormForward, NormBackward, AddUpRuns, HeadsForward, HeadsBackward, HalvesForward, HalvesBackward,
                 ActivateForward, ActivateBackward, ResidualForward, GatedResidualBackward, PixelMoments, GroupMoments,
                 GroupNormForward, PixelGradientSums, GroupPulls, GroupNormBackward, QuantizeRows, RescaleRows,
                 FewTokensProduct, WidenBytes, WidenNibbles, CopyMatrices>;

void launch_cpu(const RowKernel& kernel, Element element);

/// Queues the kernel on a cudaStream_t, and throws if the launch is refused.
void launch_cuda(const RowKernel& kernel, Element element, int device, void* stream);

}  // namespace fused
