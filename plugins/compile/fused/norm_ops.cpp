// Norms of whole tokens, with their own weights or with a modulation.

#include "fused.h"
#include "residual_link.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

/// The shift and the scale, from the op's sources. A layer's own are fetched each time, so that they are not pinned.
using Affine = std::function<std::pair<Tensor, Tensor>(const Tensors& sources)>;

/// `inputs` are x, the shift and the scale. The first of `sources` is x.
Tensor normed(const Tensors& inputs, const Tensors& sources, const Affine& affine, NormKind kind,
              const Settings& settings) {
  const auto link = std::make_shared<ResidualLink>();
  const auto make = [=](const Tensors& from) {
    const auto [shift, scale] = affine(from);
    Tensor y = empty_with_spare_columns(from[0]);
    launch(NormForward{{}, grid(y), rows(from[0]), rows(shift), rows(scale), rows(y), kind}, y);
    return y;
  };
  const auto backward = [=,
                         rooms = std::array{GradientRoom(inputs[1]), GradientRoom(inputs[2])}](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    const Tensor around = with_whole_rows(std::exchange(link->gradient, {}));
    const Tensor& x = pass.saved[0];
    const Tensor scale = affine(pass.saved).second;
    const bool sums = pass.wanted[1] || pass.wanted[2];
    const Grid runs = grid(x, sums ? summed_tokens : 1);
    const Tensor dx = pass.wanted[0] ? empty_with_spare_columns(x) : Tensor();
    const Tensors partial{run_sums(x, runs, sums), run_sums(x, runs, sums)};
    launch(NormBackward{{},
                        runs,
                        rows(gradient),
                        rows(x),
                        rows(scale),
                        rows(around),
                        rows(dx),
                        rows(partial[0]),
                        rows(partial[1]),
                        kind},
           x);
    if (!sums) return Tensors{dx};
    const Tensors totals{room_or_new(rooms[0], scale), room_or_new(rooms[1], scale)};
    add_up(partial, totals);
    return Tensors{dx, pass.wanted[1] ? totals[0] : Tensor(), totals[1]};
  };
  Tensor y = with_backward(inputs, [&] {
    Tensors from;
    std::ranges::transform(sources, std::back_inserter(from), with_whole_rows);
    return Forward{.outputs = {make(from)}, .saved = from, .backward = backward, .remake = settings.recipe(from, make)};
  })[0];
  offer_link(inputs[0], y, link);
  return y;
}

std::pair<Tensor, Tensor> among_sources(const Tensors& sources) { return {sources[1], sources[2]}; }

}  // namespace

Tensor norm_modulate(const ops::NormModulate& op, const Settings& settings) {
  if (!suits(op.x, 3) || !per_image(op.shift, op.x) || !per_image(op.scale, op.x)) return {};
  const Tensors all{op.x, op.shift, op.scale};
  return normed(all, all, among_sources, {.unit = 1, .centres = true, .epsilon = static_cast<float>(op.epsilon)},
                settings);
}

Tensor rms_modulate(const ops::RmsModulate& op, const Settings& settings) {
  if (!suits(op.x, 3) || !(per_image(op.scale, op.x) || matches(op.scale, op.x, op.x.size(2))) ||
      (op.shift.defined() && !matches(op.shift, op.x, op.scale.sizes())))
    return {};
  const Tensors all{op.x, op.shift, op.scale};
  return normed(all, all, among_sources, {.unit = 0, .centres = false, .epsilon = static_cast<float>(op.epsilon)},
                settings);
}

Tensor layer_norm(const ops::LayerNorm& op, const Settings& settings) {
  const Tensors inputs{op.x, op.bias.get(), op.weight.get()};
  if (!settings.own_kernels || !suits(op.x, 3) || !matches(inputs[1], op.x, op.x.size(2)) ||
      !matches(inputs[2], op.x, op.x.size(2)))
    return library_layer_norm(op, settings);
  const auto own = [weight = op.weight, bias = op.bias](const Tensors&) {
    return std::pair(with_whole_rows(bias.get()), with_whole_rows(weight.get()));
  };
  return normed(inputs, {op.x}, own, {.unit = 0, .centres = true, .epsilon = static_cast<float>(op.epsilon)}, settings);
}

}  // namespace fused
