// The definition of each op, in plain ATen.

#include <gesso/autograd.h>
#include <gesso/ops.h>

#include "meta.h"

namespace gesso::ops {
namespace {

/// A layer with a frozen weight is affine in `x`, so its backward needs no activation. It fetches the weight through
/// its handle: had autograd kept the tensor, the host could never move or release it.
Tensor frozen_layer(const Tensor& x, const std::function<Tensor()>& apply,
                    std::function<Tensor(const Tensor&)> adjoint) {
  return with_backward({x}, [&] {
    return Forward{.outputs = {apply()}, .backward = [adjoint = std::move(adjoint)](const Backward& pass) {
                     return Tensors{adjoint(pass.gradients[0])};
                   }};
  })[0];
}

Tensor rms_normalised(const Tensor& x, double epsilon) {
  const Tensor wide = x.to(at::kFloat);
  return wide * at::rsqrt(wide.square().mean(-1, true) + epsilon);
}

}  // namespace

Tensor Linear::plain() const {
  const auto apply = [&] { return at::linear(x, weight.get(), bias.get()); };
  const auto adjoint = [weight = weight](const Tensor& gradient) { return gradient.matmul(weight.get()); };
  Tensor y = weight.trainable() || bias.trainable() ? apply() : frozen_layer(x, apply, adjoint);
  for (const Lora& lora : loras) {
    const Tensor change =
        at::linear(at::linear(x, lora.down.to(x.scalar_type())), lora.up.to(x.scalar_type())) * lora.scale;
    const int64_t other_rows = y.size(-1) - change.size(-1);
    y = y + (other_rows == 0 ? change : at::constant_pad_nd(change, {lora.first_row, other_rows - lora.first_row}));
  }
  return y;
}

Tensor Convolution::plain() const {
  const auto apply = [&] { return at::conv2d(x, weight.get(), bias.get(), stride, padding); };
  if (weight.trainable() || bias.trainable()) return apply();
  const auto adjoint = [weight = weight, shape = x.sizes().vec(), stride = stride,
                        padding = padding](const Tensor& gradient) {
    const Tensor filters = weight.get();
    const Tensor shape_only = at::empty(shape, gradient.options(), filters.suggest_memory_format());
    return std::get<0>(at::convolution_backward(gradient, shape_only, filters, std::nullopt, {stride, stride},
                                                {padding, padding}, {1, 1}, false, {0, 0}, 1, {true, false, false}));
  };
  return frozen_layer(x, apply, adjoint);
}

Tensor Attention::plain() const {
  if (q.is_meta()) return meta::attention(q, k, v);
  const std::optional<Tensor> optional_mask = mask.defined() ? std::optional(mask) : std::nullopt;
  const bool grouped = q.size(2) != k.size(2);
  return at::scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), optional_mask, 0.0,
                                          causal, scale, grouped)
      .transpose(1, 2)
      .flatten(2);
}

Tensor LayerNorm::plain() const { return at::layer_norm(x, {x.size(-1)}, weight.get(), bias.get(), epsilon); }

Tensor RmsNorm::plain() const { return rms_normalised(x, epsilon).to(x.scalar_type()) * weight.get(); }

Tensor GroupNorm::plain() const {
  const Tensor y = at::group_norm(x, groups, weight.get(), bias.get(), epsilon);
  return silu ? at::silu(y) : y;
}

Tensor NormModulate::plain() const {
  return at::layer_norm(x, {x.size(-1)}, {}, {}, epsilon) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1);
}

Tensor NormRope::plain() const {
  const Tensors pair = (rms_normalised(x, epsilon) * weight.get()).unflatten(-1, {-1, 2}).unbind(-1);
  const Tensors turn = rotation.unsqueeze(1).unflatten(-1, {-1, 2}).unbind(-1);
  const Tensor& cos = turn[0];
  const Tensor& sin = turn[1];
  return at::stack({pair[0] * cos - pair[1] * sin, pair[1] * cos + pair[0] * sin}, -1).flatten(-2).to(x.scalar_type());
}

Tensor GatedActivation::plain() const { return Activate{.x = gate, .activation = activation}.plain() * x; }

Tensor Concat::plain() const { return at::cat(parts, axis); }

Tensor GatedResidual::plain() const { return x + gate.unsqueeze(1) * y; }

Tensor Activate::plain() const {
  switch (activation) {
    case Activation::gelu: return at::gelu(x);
    case Activation::gelu_tanh: return at::gelu(x, "tanh");
    case Activation::quick_gelu: return x * at::sigmoid(1.702 * x);
    case Activation::silu: break;
  }
  return at::silu(x);
}

}  // namespace gesso::ops
