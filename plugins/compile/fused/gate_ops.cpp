// Activations and residual connections.

#include "fused.h"
#include "residual_link.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

Passenger carried(const Tensor& from, const Tensor& to) {
  return from.defined() ? Passenger{rows(from), rows(to), static_cast<int>(from.size(2))} : Passenger();
}

Curve curve_of(ops::Activation activation) {
  static_assert(static_cast<int>(Curve::silu) == static_cast<int>(ops::Activation::silu));
  return static_cast<Curve>(activation);
}

/// The features of `first`, and then those of curve(gate) * x. `first` and `x` may be undefined.
Tensor activated(const Tensor& first, const Tensor& gate, const Tensor& x, Curve curve, const Settings& settings) {
  if (gate.dim() == 2 && !first.defined()) {
    const Tensor y = activated({}, gate.unsqueeze(0), x.defined() ? x.unsqueeze(0) : x, curve, settings);
    return y.defined() ? y.squeeze(0) : y;
  }
  if (!suits(gate, 3) || (x.defined() && !matches(x, gate, gate.sizes()))) return {};
  if (first.defined() && !matches(first, gate, {gate.size(0), gate.size(1), first.size(-1)})) return {};
  const int64_t before = first.defined() ? first.size(2) : 0;

  const auto make = [=](const Tensors& from) {
    const Tensor& gates = from[0];
    Tensor y = gates.new_empty({gates.size(0), gates.size(1), before + gates.size(2)});
    launch(ActivateForward{{},
                           grid(gates),
                           rows(gates),
                           rows(from[1]),
                           rows(y.slice(2, before)),
                           curve,
                           carried(from[2], y.slice(2, 0, before))},
           y);
    return y;
  };
  // Attention's libraries would copy a gradient that is not contiguous.
  const auto backward = [=, rooms = std::array{GradientRoom(gate), GradientRoom(x)}](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    const auto [gates, factors] = unpack<2>(pass.saved);
    const Tensor of_first = pass.wanted[2] ? gradient.slice(2, 0, before) : Tensor();
    Tensors result{room_or_new(rooms[0], gates), factors.defined() ? room_or_new(rooms[1], factors) : Tensor(),
                   of_first.defined() ? like(of_first) : Tensor()};
    launch(ActivateBackward{{},
                            grid(gates),
                            rows(gradient.slice(2, before)),
                            rows(gates),
                            rows(factors),
                            rows(result[0]),
                            rows(result[1]),
                            curve,
                            carried(of_first, result[2])},
           gradient);
    return result;
  };
  return with_backward({gate, x, first}, [&] {
    const Tensors from{with_whole_rows(gate), with_whole_rows(x), with_whole_rows(first)};
    return Forward{.outputs = {make(from)},
                   .saved = {from[0], from[1]},
                   .backward = backward,
                   .remake = settings.recipe(from, make)};
  })[0];
}

/// x + gate * y, where `gate` may be undefined.
Tensor added(const Tensor& x, const Tensor& gate, const Tensor& y) {
  if (!suits(x, 3) || (gate.defined() && !per_image(gate, x)) || !matches(y, x, x.sizes())) return {};
  const auto backward = [link = claim_link(x, y), room = GradientRoom(gate)](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    const auto [gates, branch] = unpack<2>(pass.saved);
    if (link) link->gradient = gradient;
    Tensors result{link ? Tensor() : gradient, {}, gradient};
    if (!gates.defined()) return result;

    const Grid runs = grid(gradient, pass.wanted[1] ? summed_tokens : 1);
    const Tensor sums = run_sums(gradient, runs, pass.wanted[1]);
    result[2] = empty_with_spare_columns(gradient);
    launch(GatedResidualBackward{{}, runs, rows(gradient), rows(gates), rows(result[2]), rows(branch), rows(sums)},
           gradient);
    if (pass.wanted[1]) add_up({sums}, {result[1] = room_or_new(room, gates)});
    return result;
  };
  return with_backward({x, gate, y}, [&] {
    const Tensors from{with_whole_rows(x), with_whole_rows(gate), with_whole_rows(y)};
    const Tensor sum = like(x);
    launch(ResidualForward{{}, grid(x), rows(from[0]), rows(from[1]), rows(from[2]), rows(sum)}, x);
    const bool keeps_branch = gate.defined() && gate.requires_grad();
    return Forward{.outputs = {sum}, .saved = {from[1], keeps_branch ? from[2] : Tensor()}, .backward = backward};
  })[0];
}

}  // namespace

Tensor activate(const ops::Activate& op, const Settings& settings) {
  return activated({}, op.x, {}, curve_of(op.activation), settings);
}

Tensor gated_activation(const ops::GatedActivation& op, const Settings& settings) {
  return activated({}, op.gate, op.x, curve_of(op.activation), settings);
}

Tensor concat_activation(const ops::ConcatActivation& op, const Settings& settings) {
  return activated(op.first, op.gate, op.x, curve_of(op.activation), settings);
}

Tensor sigmoid_gate(const ops::SigmoidGate& op, const Settings& settings) {
  return activated({}, op.gate, op.x, Curve::sigmoid, settings);
}

Tensor residual(const ops::Residual& op, const Settings& /*settings*/) { return added(op.x, {}, op.y); }

Tensor gated_residual(const ops::GatedResidual& op, const Settings& /*settings*/) { return added(op.x, op.gate, op.y); }

}  // namespace fused
