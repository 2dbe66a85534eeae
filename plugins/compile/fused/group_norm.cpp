#include "fused.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

/// [B, pixels, C]
Tensor as_tokens(const Tensor& image) { return image.permute({0, 2, 3, 1}).contiguous().flatten(1, 2); }

Tensor as_image(const Tensor& tokens, at::IntArrayRef shape) {
  return tokens.unflatten(1, shape.slice(2)).permute({0, 3, 1, 2}).detach();
}

/// Few enough runs for a block to add up a group's, and enough to fill a GPU.
Grid summing(const Tensor& x) {
  constexpr int64_t most_runs = 1024;
  return grid(x, std::max(summed_tokens, (x.size(1) + most_runs - 1) / most_runs));
}

/// An item reads its channels' coefficients once for so many pixels.
Grid applying(const Tensor& x) { return grid(x, 4); }

Grid by_groups(const Tensor& x, int64_t groups) {
  return {static_cast<uint32_t>(x.size(0)), 1, static_cast<uint32_t>(groups), static_cast<int>(x.size(2) / groups)};
}

Groups groups_of(const Tensor& x, const Tensors& sums) { return {summing(x), rows(sums[0]), rows(sums[1])}; }

Tensor per_channel(const Tensor& x, int64_t count) {
  return at::empty({x.size(0), count, x.size(2)}, x.options().dtype(at::kFloat));
}

Tensor coefficients_of(const Tensor& x, const Tensor& weight, const Tensor& bias, const ops::GroupNorm& op) {
  const Tensors sums{run_sums(x, summing(x)), run_sums(x, summing(x))};
  launch(PixelMoments{{}, summing(x), rows(x), rows(sums[0]), rows(sums[1])}, x);
  Tensor coefficients = per_channel(x, coefficient_count);
  launch(GroupMoments{{},
                      by_groups(x, op.groups),
                      groups_of(x, sums),
                      rows(weight),
                      rows(bias),
                      rows(coefficients),
                      static_cast<float>(op.epsilon)},
         x);
  return coefficients;
}

/// `pass.saved` is the input and its coefficients.
Tensors group_norm_backward(const Backward& pass, int64_t groups, bool silu) {
  const Tensor gradient = as_tokens(pass.gradients[0]);
  const auto [x, coefficients] = unpack<2>(pass.saved);
  const NormedGradient of{rows(gradient), rows(x), rows(coefficients), silu};
  const Tensors sums{run_sums(x, summing(x)), run_sums(x, summing(x))};
  launch(PixelGradientSums{{}, summing(x), of, rows(sums[0]), rows(sums[1])}, x);

  Tensors result(3);
  if (pass.wanted[1] || pass.wanted[2]) {
    const Tensor of_bias = sums[0].sum(1);
    const Tensor centred = sums[1].sum(1) - coefficients.select(1, group_mean) * of_bias;
    result = {{}, (centred * coefficients.select(1, group_rstd)).sum(0), of_bias.sum(0)};
  }
  if (!pass.wanted[0]) return result;
  const Tensor pulls = per_channel(x, 2);
  launch(GroupPulls{{}, by_groups(x, groups), groups_of(x, sums), rows(coefficients), rows(pulls)}, x);
  const Tensor dx = like(x);
  launch(GroupNormBackward{{}, applying(x), of, rows(pulls), rows(dx)}, x);
  result[0] = as_image(dx, pass.gradients[0].sizes());
  return result;
}

}  // namespace

Tensor group_norm(const ops::GroupNorm& op, const Settings& settings) {
  const Tensor weight = op.weight.get();
  const Tensor bias = op.bias.get();
  if (!settings.own_kernels || !suits(op.x, 4) || op.x.stride(1) != 1 || op.x.size(1) % op.groups != 0 ||
      !matches(weight, op.x, op.x.size(1)) || !matches(bias, op.x, op.x.size(1)))
    return library_group_norm(op, settings);

  const auto make = [silu = op.silu, shape = op.x.sizes().vec()](const Tensors& from) {
    const Tensor y = like(from[0]);
    launch(GroupNormForward{{}, applying(y), rows(from[0]), rows(from[1]), rows(y), silu}, y);
    return as_image(y, shape);
  };
  return with_backward({op.x, weight, bias}, [&] {
    const Tensor x = as_tokens(op.x);
    const Tensors from{x, coefficients_of(x, with_whole_rows(weight), with_whole_rows(bias), op)};
    return Forward{.outputs = {make(from)},
                   .saved = from,
                   .backward = [groups = op.groups, silu = op.silu](
                                   const Backward& pass) { return group_norm_backward(pass, groups, silu); },
                   .remake = settings.recipe(from, make)};
  })[0];
}

}  // namespace fused
