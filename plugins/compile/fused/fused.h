#pragma once

#include <gesso/autograd.h>
#include <gesso/lora_copies.h>

#include "../tuner.h"

/// The fused version of each op. One returns an undefined tensor for arguments that it leaves to the next version.
namespace fused {

using gesso::Tensor;

#ifdef GESSO_CUDA_KERNELS
inline constexpr bool has_cuda_kernels = true;
#else
inline constexpr bool has_cuda_kernels = false;
#endif

struct Settings {
  bool remake = true;
  bool own_kernels = true;
  bool tensor_cores = false;  ///< whether the tile kernels' products run here
  bool channels_last = false;
  std::shared_ptr<Tuner> tuner;  ///< null for fixed choices

  /// For an op whose output is `make` of its sources.
  gesso::Remake recipe(gesso::Tensors sources, std::function<Tensor(const gesso::Tensors&)> make) const {
    return remake ? gesso::Remake{std::move(sources), std::move(make)} : gesso::Remake();
  }
};

Tensor linear(const gesso::ops::Linear& op, const Settings& settings);
/// The scales, the bias and the adapters are applied inside the product.
Tensor linear_in_one_8_bit_kernel(const gesso::ops::Linear& op, const Settings& settings);
Tensor linear_in_8_bits(const gesso::ops::Linear& op, const Settings& settings);

Tensor convolution(const gesso::ops::Convolution& op, const Settings& settings);
Tensor concatenate(const gesso::ops::Concat& op, const Settings& settings);

// Where Gesso's own kernels do not suit, these call the two after them.
Tensor layer_norm(const gesso::ops::LayerNorm& op, const Settings& settings);
Tensor group_norm(const gesso::ops::GroupNorm& op, const Settings& settings);
Tensor library_layer_norm(const gesso::ops::LayerNorm& op, const Settings& settings);
Tensor library_group_norm(const gesso::ops::GroupNorm& op, const Settings& settings);

// These need Gesso's own kernels.
Tensor rms_norm(const gesso::ops::RmsNorm& op, const Settings& settings);
Tensor norm_modulate(const gesso::ops::NormModulate& op, const Settings& settings);
Tensor norm_rope(const gesso::ops::NormRope& op, const Settings& settings);
Tensor joint_attention(const gesso::ops::JointAttention& op, const Settings& settings);
Tensor activate(const gesso::ops::Activate& op, const Settings& settings);
Tensor gated_activation(const gesso::ops::GatedActivation& op, const Settings& settings);
Tensor concat_activation(const gesso::ops::ConcatActivation& op, const Settings& settings);
Tensor rms_modulate(const gesso::ops::RmsModulate& op, const Settings& settings);
Tensor sigmoid_gate(const gesso::ops::SigmoidGate& op, const Settings& settings);
Tensor residual(const gesso::ops::Residual& op, const Settings& settings);
Tensor gated_residual(const gesso::ops::GatedResidual& op, const Settings& settings);
Tensor dequantize(const gesso::ops::Dequantize& op, const Settings& settings);

std::function<void()> lora_copier(const std::vector<gesso::ReadsLoraCopies::Copy>& copies);

/// For a value of `compile.attention`.
std::vector<gesso::Kernel> attention_kernels(const std::string& choice, const gesso::Platform& platform,
                                             const Settings& settings);

}  // namespace fused
