// The definition of each op, in plain ATen.

#include <gesso/autograd.h>
#include <gesso/ops.h>

#include "meta.h"

namespace gesso::ops {
namespace {

/// A layer's backward fetches the weight through its handle: had autograd kept the tensor, the host could never move
/// or release it. `backward` gives the gradients of x, the weight and the bias. It gets `x` only if the weight is
/// trained.
Tensor layer(const Tensor& x, const Weight& weight, const Weight& bias,
             const std::function<Tensor(const Tensor&, const Tensor&)>& apply,
             const std::function<Tensors(const Backward&)>& backward) {
  const Tensors inputs{x, weight.get(), bias.get()};
  return with_backward(inputs, [&] {
    return Forward{
        .outputs = {apply(inputs[1], inputs[2])}, .saved = {weight.trainable() ? x : Tensor()}, .backward = backward};
  })[0];
}

Tensor rms_normalised(const Tensor& x, double epsilon) {
  const Tensor wide = x.to(at::kFloat);
  return wide * at::rsqrt(wide.square().mean(-1, true) + epsilon);
}

/// `rotation` is [T, D] or [B, T, D].
Tensor turn_pairs(const Tensor& x, const Tensor& rotation) {
  const auto [first, second] = unpack<2>(x.unflatten(-1, {-1, 2}).unbind(-1));
  const auto [cos, sin] = unpack<2>(rotation.unsqueeze(-2).unflatten(-1, {-1, 2}).unbind(-1));
  return at::stack({first * cos - second * sin, second * cos + first * sin}, -1).flatten(-2);
}

/// One stream's q or k, by the older ops where they can do it. `rotation` is that of its own tokens.
Tensor prepared(const JointAttention& op, const Tensor& x, const Weight& norm, const Tensor& rotation) {
  if (!norm) return x;
  if (op.norm_offset == 0 && !rotation.defined()) return run(RmsNorm{.x = x, .weight = norm, .epsilon = op.epsilon});
  if (op.norm_offset == 0 && !op.turns_halves && rotation.dim() == 2)
    return run(NormRope{.x = x, .weight = norm, .rotation = rotation, .epsilon = op.epsilon});
  Tensor y = rms_normalised(x, op.epsilon) * (norm.get().to(at::kFloat) + op.norm_offset);
  if (rotation.defined()) y = op.turns_halves ? turn_halves(y, rotation) : turn_pairs(y, rotation);
  return y.to(x.scalar_type());
}

}  // namespace

Tensor turn_halves(const Tensor& x, const Tensor& rotation) {
  const auto [first, second] = unpack<2>(x.chunk(2, -1));
  const auto [cos, sin] = unpack<2>(rotation.unsqueeze(-2).chunk(2, -1));
  return at::cat({first * cos - second * sin, second * cos + first * sin}, -1).to(x.scalar_type());
}

Tensor Linear::plain() const {
  const auto backward = [weight = weight](const Backward& pass) {
    const Tensor& gradient = pass.gradients[0];
    const auto by_rows = [](const Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); };
    return Tensors{pass.wanted[0] ? gradient.matmul(weight.get()) : Tensor(),
                   pass.wanted[1] ? by_rows(gradient).t().mm(by_rows(pass.saved[0])) : Tensor(),
                   pass.wanted[2] ? by_rows(gradient).sum(0) : Tensor()};
  };
  Tensor y = layer(
      x, weight, bias, [&](const Tensor& matrix, const Tensor& added) { return at::linear(x, matrix, added); },
      backward);
  for (const Lora& lora : loras) {
    const Tensor change =
        at::linear(at::linear(x, lora.down.to(x.scalar_type())), lora.up.to(x.scalar_type())) * lora.scale;
    const int64_t other_rows = y.size(-1) - change.size(-1);
    y = y + (other_rows == 0 ? change : at::constant_pad_nd(change, {lora.first_row, other_rows - lora.first_row}));
  }
  return y;
}

Tensor Convolution::plain() const {
  const auto backward = [weight = weight, shape = x.sizes().vec(), stride = stride,
                         padding = padding](const Backward& pass) {
    const Tensor& gradient = pass.gradients[0];
    const Tensor filters = weight.get();
    const Tensor input =
        pass.saved[0].defined() ? pass.saved[0] : at::empty(shape, gradient.options(), filters.suggest_memory_format());
    const auto [of_x, of_filters, of_bias] = at::convolution_backward(
        gradient, input, filters, at::IntArrayRef{filters.size(0)}, {stride, stride}, {padding, padding}, {1, 1}, false,
        {0, 0}, 1, {pass.wanted[0], pass.wanted[1], pass.wanted[2]});
    return Tensors{of_x, of_filters, of_bias};
  };
  return layer(
      x, weight, bias,
      [&](const Tensor& filters, const Tensor& added) { return at::conv2d(x, filters, added, stride, padding); },
      backward);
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
  return turn_pairs(rms_normalised(x, epsilon) * weight.get(), rotation).to(x.scalar_type());
}

Tensor RmsModulate::plain() const {
  const Tensor scaled = rms_normalised(x, epsilon).to(x.scalar_type()) * scale.unsqueeze(-2);
  return shift.defined() ? scaled + shift.unsqueeze(-2) : scaled;
}

Tensor SigmoidGate::plain() const { return at::sigmoid(gate) * x; }

Tensor GatedActivation::plain() const { return Activate{.x = gate, .activation = activation}.plain() * x; }

Tensor Concat::plain() const { return at::cat(parts, axis); }

Tensor GatedResidual::plain() const { return x + gate.unsqueeze(1) * y; }

Tensor Residual::plain() const { return x + y; }

// This and the next are made of other ops, so that a strategy with kernels for only those still serves them.
Tensor JointAttention::plain() const {
  std::array<Tensors, 3> parts;
  for (int64_t first = 0; const Stream& stream : streams) {
    const int64_t tokens = stream.q.size(1);
    const Tensor own = rotation.defined() ? rotation.narrow(-2, first, tokens) : rotation;
    parts[0].push_back(prepared(*this, stream.q, stream.q_norm, own));
    parts[1].push_back(prepared(*this, stream.k, stream.k_norm, own));
    parts[2].push_back(stream.v);
    first += tokens;
  }
  const auto joined = [&](size_t i) { return streams.size() == 1 ? parts[i][0] : cat(parts[i], 1); };
  return run(Attention{.q = joined(0), .k = joined(1), .v = joined(2), .mask = mask});
}

Tensor ConcatActivation::plain() const {
  const Tensor activated =
      x.defined() ? run(GatedActivation{.gate = gate, .x = x, .activation = activation}) : activate(gate, activation);
  return cat({first, activated}, -1);
}

Tensor Dequantize::plain() const {
  if (!levels.defined()) return codes.to(type).mul_(scales);
  const Tensor values = levels.index_select(0, codes.flatten().to(at::kInt));
  values.view({scales.numel(), -1}).mul_(scales.view({-1, 1}));
  return values.view({codes.size(0), -1});
}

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
