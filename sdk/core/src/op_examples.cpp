// Small arguments for each op. Sizes are odd on purpose, and widths fall on both sides of a vector's and a warp's.
// Half of the widths are whole vectors, as real ones are, since kernels take another path for those.

#include <gesso/ops.h>

namespace gesso::ops {
namespace {

int64_t width(Trial& trial, int64_t low, int64_t high) {
  const int64_t drawn = trial.between(low, high);
  return trial.between(0, 1) == 0 ? drawn : (drawn + 7) / 8 * 8;
}

Shape tokens(Trial& trial) { return {trial.between(1, 3), trial.between(1, 37), width(trial, 5, 700)}; }
Shape heads(Trial& trial) {
  return {trial.between(1, 3), trial.between(1, 37), trial.between(1, 5), 2 * width(trial, 2, 70)};
}
Shape per_picture(const Shape& tokens) { return {tokens[0], tokens[2]}; }
bool maybe(Trial& trial) { return trial.between(0, 3) != 0; }

}  // namespace

Linear Linear::example(Trial& trial) {
  const Shape x = maybe(trial) ? tokens(trial) : per_picture(tokens(trial));
  const int64_t out = width(trial, 3, 70);
  const int64_t rank = trial.between(2, 9);
  Linear op{.x = trial.input(x), .weight = trial.weight({out, x.back()})};
  if (maybe(trial)) op.bias = trial.weight({out});
  const int64_t adapters = trial.between(0, 3);
  for (int64_t i = 0; i < adapters; ++i) {
    const int64_t rows = out / adapters;
    op.loras.push_back({.down = trial.parameter({rank + i, x.back()}),
                        .up = trial.parameter({rows, rank + i}),
                        .scale = 0.3 / static_cast<double>(i + 1),
                        .first_row = i * rows});
  }
  return op;
}

Convolution Convolution::example(Trial& trial) {
  const int64_t in = trial.between(1, 9);
  const int64_t out = trial.between(1, 9);
  return {.x = trial.input({2, in, trial.between(3, 12), trial.between(3, 12)}),
          .weight = trial.weight({out, in, 3, 3}),
          .bias = trial.weight({out}),
          .stride = trial.between(1, 2),
          .padding = trial.between(0, 1)};
}

Attention Attention::example(Trial& trial) {
  const int64_t heads = trial.between(1, 3);
  const int64_t queries = trial.between(2, 37);
  const Shape keys{2, trial.between(2, 37), heads, 8 * trial.between(1, 8)};
  Attention op{.q = trial.input({2, queries, heads * trial.between(1, 2), keys[3]}),
               .k = trial.input(keys),
               .v = trial.input(keys)};
  if (!maybe(trial)) op.mask = trial.constant({1, 1, queries, keys[1]}).to(op.q.scalar_type());
  op.causal = !op.mask.defined() && !maybe(trial);
  return op;
}

LayerNorm LayerNorm::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.x = trial.input(x), .weight = trial.weight({x[2]}), .bias = trial.weight({x[2]})};
}

RmsNorm RmsNorm::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.x = trial.input(x), .weight = trial.weight({x[2]})};
}

GroupNorm GroupNorm::example(Trial& trial) {
  const int64_t groups = trial.between(1, 4);
  // With one channel a gradient is one sum, and has no relative error to speak of when its terms cancel.
  const int64_t channels = groups * width(trial, groups == 1 ? 2 : 1, 5);
  const Shape pixels{2, trial.between(2, 9), trial.between(2, 9), channels};
  return {.x = maybe(trial) ? trial.input(pixels).contiguous().permute({0, 3, 1, 2})
                            : trial.input({2, channels, pixels[1], pixels[2]}),
          .weight = trial.weight({channels}),
          .bias = trial.weight({channels}),
          .groups = groups,
          .silu = maybe(trial)};
}

NormModulate NormModulate::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.x = trial.input(x), .shift = trial.input(per_picture(x)), .scale = trial.input(per_picture(x))};
}

NormRope NormRope::example(Trial& trial) {
  const Shape x = heads(trial);
  return {.x = trial.input(x), .weight = trial.weight({x[3]}), .rotation = trial.constant({x[1], x[3]})};
}

Activate Activate::example(Trial& trial) {
  return {.x = trial.input(maybe(trial) ? tokens(trial) : per_picture(tokens(trial))),
          .activation = static_cast<Activation>(trial.between(0, 3))};
}

Concat Concat::example(Trial& trial) {
  const int64_t axis = trial.between(-2, 2);
  const Shape first = tokens(trial);
  Shape second = first;
  second[(axis + 3) % 3] = trial.between(1, 9);
  return {.parts = {trial.input(first), trial.input(second)}, .axis = axis};
}

GatedActivation GatedActivation::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.gate = trial.input(x), .x = trial.input(x), .activation = static_cast<Activation>(trial.between(0, 3))};
}

GatedResidual GatedResidual::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.x = trial.input(x), .gate = trial.input(per_picture(x)), .y = trial.input(x)};
}

Residual Residual::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.x = trial.input(x), .y = trial.input(x)};
}

JointAttention JointAttention::example(Trial& trial) {
  Shape x = heads(trial);
  JointAttention op;
  int64_t all_tokens = 0;
  for (int64_t left = trial.between(1, 2); left > 0; --left) {
    all_tokens += x[1] = trial.between(5, 19);
    op.streams.push_back({trial.input(x), trial.input(x), trial.input(x), trial.weight({x[3]}), trial.weight({x[3]})});
  }
  // Small scores keep the softmax from magnifying their rounding.
  if (maybe(trial))
    op.rotation = trial.constant(maybe(trial) ? Shape{all_tokens, x[3]} : Shape{x[0], all_tokens, x[3]}) / 2;
  op.turns_halves = op.rotation.defined() && trial.between(0, 1) == 0;
  if (op.rotation.defined() && !maybe(trial)) op.norm_offset = 0.5;
  if (!maybe(trial)) {
    const Tensor drawn = trial.constant({x[0], 1, 1, all_tokens});
    op.mask = drawn.ge(drawn.mean(3, true));
  }
  return op;
}

RmsModulate RmsModulate::example(Trial& trial) {
  const Shape x = tokens(trial);
  const Shape own = maybe(trial) ? per_picture(x) : Shape{x[2]};
  return {.x = trial.input(x), .shift = maybe(trial) ? trial.input(own) : Tensor(), .scale = trial.input(own)};
}

SigmoidGate SigmoidGate::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.gate = trial.input(x), .x = trial.input(x)};
}

ConcatActivation ConcatActivation::example(Trial& trial) {
  const Shape x = tokens(trial);
  return {.first = trial.input({x[0], x[1], 8 * trial.between(1, 40)}),
          .gate = trial.input(x),
          .x = maybe(trial) ? trial.input(x) : Tensor(),
          .activation = static_cast<Activation>(trial.between(0, 3))};
}

Dequantize Dequantize::example(Trial& trial) {
  const at::ScalarType type = trial.weight({1}).type();
  const int64_t rows = trial.between(1, 37);
  const int64_t format = trial.between(0, 2);
  if (format == 0) {
    const int64_t blocks = trial.between(1, 9);
    return {.codes = (trial.constant({rows, 32 * blocks}).abs() * 100).clamp_max(255).to(at::kByte),
            .scales = trial.constant({rows, blocks}),
            .levels = trial.constant({256, 2}).to(type),
            .type = type};
  }
  const Tensor values = trial.constant({rows, 2 * width(trial, 3, 350)}).pow(3).clamp(-12, 12) * 10;
  return {.codes = values.to(format == 1 ? at::kChar : at::kFloat8_e4m3fn),
          .scales = trial.constant({rows, 1}),
          .type = type};
}

}  // namespace gesso::ops
