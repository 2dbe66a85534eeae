#pragma once

#include <gesso/ops.h>

/// The fused version of each op. One returns an undefined tensor for arguments that it leaves to the plain version.
namespace fused {

#ifdef GESSO_CUDA_KERNELS
inline constexpr bool has_cuda_kernels = true;
#else
inline constexpr bool has_cuda_kernels = false;
#endif

gesso::Tensor linear(const gesso::ops::Linear& op);
gesso::Tensor norm_modulate(const gesso::ops::NormModulate& op);
gesso::Tensor norm_rope(const gesso::ops::NormRope& op);
gesso::Tensor gated_residual(const gesso::ops::GatedResidual& op);

}  // namespace fused
