#pragma once

#include <gesso/buffers.h>
#include <gesso/kernel.h>

#include <optional>

/// The ops that families are written in. None changes its arguments. B is the batch, T tokens, H heads and D features.
namespace gesso::ops {

#define GESSO_OP(Type, op_name)                     \
  static constexpr std::string_view name = op_name; \
  Tensor plain() const;                             \
  Shape signature() const;                          \
  static Type example(Trial& trial)

/// A low-rank update: scale * up * down is added to the layer's matrix, from `first_row` on. Both matrices are fp32.
struct Lora {
  Tensor down;  ///< [rank, in]
  Tensor up;    ///< [rows, rank]
  double scale = 1;
  int64_t first_row = 0;
};

struct GESSO_API Linear {
  GESSO_OP(Linear, "linear");
  Tensor x;  ///< [..., in]
  Weight weight, bias;
  std::vector<Lora> loras;
};

struct GESSO_API Convolution {
  GESSO_OP(Convolution, "convolution");
  Tensor x;  ///< [B, channels, height, width]
  Weight weight, bias;
  int64_t stride = 1;
  int64_t padding = 0;
};

/// Scaled dot-product attention, giving [B, T, H * D].
struct GESSO_API Attention {
  GESSO_OP(Attention, "attention");
  Tensor q, k, v;  ///< [B, T, H, D]. Several query heads may share one head of k and v
  Tensor mask;     ///< broadcasts to [B, H, Tq, Tk]: booleans (true attends), or a bias to add
  bool causal = false;
  std::optional<double> scale;  ///< 1 / sqrt(D) if unset
};

struct GESSO_API LayerNorm {
  GESSO_OP(LayerNorm, "layer_norm");
  Tensor x;
  Weight weight, bias;
  double epsilon = 1e-5;
};

/// Computed in fp32 whatever the type of `x`.
struct GESSO_API RmsNorm {
  GESSO_OP(RmsNorm, "rms_norm");
  Tensor x;
  Weight weight;
  double epsilon = 1e-6;
};

struct GESSO_API GroupNorm {
  GESSO_OP(GroupNorm, "group_norm");
  Tensor x;  ///< [B, channels, height, width]
  Weight weight, bias;
  int64_t groups = 32;
  double epsilon = 1e-6;
  bool silu = false;  ///< applied to the result
};

/// layer_norm(x) * (1 + scale) + shift
struct GESSO_API NormModulate {
  GESSO_OP(NormModulate, "norm_modulate");
  Tensor x;             ///< [B, T, D]
  Tensor shift, scale;  ///< [B, D]
  double epsilon = 1e-6;
};

/// An RMS norm of each head, then a rotation of each adjacent pair of features.
struct GESSO_API NormRope {
  GESSO_OP(NormRope, "norm_rope");
  Tensor x;         ///< [B, T, H, D]
  Weight weight;    ///< [D]
  Tensor rotation;  ///< [T, D] in fp32: the cosine and the sine of each pair's angle, side by side
  double epsilon = 1e-6;
};

enum class Activation : uint8_t { gelu, gelu_tanh, quick_gelu, silu };

struct GESSO_API Activate {
  GESSO_OP(Activate, "activate");
  Tensor x;
  Activation activation = Activation::silu;
};

/// at::cat, for parts that backward needs anyway or that come from cheap ops: the result need then not be saved.
struct GESSO_API Concat {
  GESSO_OP(Concat, "concat");
  Tensors parts;
  int64_t axis = 0;
};

/// activation(gate) * x
struct GESSO_API GatedActivation {
  GESSO_OP(GatedActivation, "gated_activation");
  Tensor gate, x;
  Activation activation = Activation::silu;
};

/// x + gate * y
struct GESSO_API GatedResidual {
  GESSO_OP(GatedResidual, "gated_residual");
  Tensor x;     ///< [B, T, D]
  Tensor gate;  ///< [B, D]
  Tensor y;     ///< [B, T, D]
};

// Since SDK 1.1.

/// x + y, of one shape, where y is a branch that starts with a norm of x.
struct GESSO_API Residual {
  GESSO_OP(Residual, "residual");
  Tensor x, y;  ///< [B, T, D]
};

/// Attention over the tokens of all streams, one after another, giving [B, T, H * D].
struct GESSO_API JointAttention {
  struct Stream {
    Tensor q, k, v;         ///< [B, its own T, H, D]
    Weight q_norm, k_norm;  ///< [D], for an RMS norm of each head; both or neither
  };

  GESSO_OP(JointAttention, "joint_attention");
  std::vector<Stream> streams;
  Tensor rotation;  ///< of all tokens, as for `NormRope` or [B, T, D]; it needs the norms, and may be undefined
  double epsilon = 1e-6;
  Tensor mask;            ///< [B, 1, 1, T], true for the keys that count; or undefined
  float norm_offset = 0;  ///< what the norms add to their weights
  /// Whether feature i turns with feature i + D / 2. A row of `rotation` then has all cosines, and then all sines.
  bool turns_halves = false;
};

/// rms_norm(x) * scale + shift
struct GESSO_API RmsModulate {
  GESSO_OP(RmsModulate, "rms_modulate");
  Tensor x;             ///< [B, T, D]
  Tensor shift, scale;  ///< both [B, D] or both [D]; the shift may be undefined
  double epsilon = 1e-6;
};

/// sigmoid(gate) * x
struct GESSO_API SigmoidGate {
  GESSO_OP(SigmoidGate, "sigmoid_gate");
  Tensor gate, x;  ///< [B, T, D]
};

/// The features of `first`, and then those of activation(gate) * x.
struct GESSO_API ConcatActivation {
  GESSO_OP(ConcatActivation, "concat_activation");
  Tensor first;    ///< [B, T, any]
  Tensor gate, x;  ///< [B, T, D]; without `x` it is a plain activation
  Activation activation = Activation::silu;
};

/// A frozen matrix from its codes.
struct GESSO_API Dequantize {
  GESSO_OP(Dequantize, "dequantize");
  Tensor codes;   ///< [rows, columns] of int8 or e4m3; with `levels`, bytes for two columns each
  Tensor scales;  ///< fp32: [rows, 1], or with `levels` one for every 64 columns
  Tensor levels;  ///< [256, 2] in `type`: the two values that each byte stands for; or undefined
  at::ScalarType type = at::kFloat;
};

#undef GESSO_OP

inline Tensor activate(const Tensor& x, Activation activation) {
  return run(Activate{.x = x, .activation = activation});
}

inline Tensor cat(Tensors parts, int64_t axis) { return run(Concat{.parts = std::move(parts), .axis = axis}); }

inline Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v) {
  return run(Attention{.q = q, .k = k, .v = v});
}

inline Tensor norm_modulate(const Tensor& x, const Tensor& shift, const Tensor& scale) {
  return run(NormModulate{.x = x, .shift = shift, .scale = scale});
}

inline Tensor norm_rope(const Tensor& x, const Weight& weight, const Tensor& rotation) {
  return run(NormRope{.x = x, .weight = weight, .rotation = rotation});
}

inline Tensor gated_residual(const Tensor& x, const Tensor& gate, const Tensor& y) {
  return run(GatedResidual{.x = x, .gate = gate, .y = y});
}

inline Tensor residual(const Tensor& x, const Tensor& y) { return run(Residual{.x = x, .y = y}); }

/// The rotation of `JointAttention::turns_halves`, alone and in plain ATen. Since SDK 1.1.
GESSO_API Tensor turn_halves(const Tensor& x, const Tensor& rotation);

/// [B, T, H * D] as [B, T, H, D].
inline Tensor split_heads(const Tensor& x, int64_t heads) { return x.unflatten(-1, {heads, -1}); }

}  // namespace gesso::ops
