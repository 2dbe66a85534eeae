// Connects the row kernels to autograd.

#include "fused.h"
#include "rows.h"

namespace fused {

using namespace gesso;

namespace {

bool suits(const Tensor& x, int64_t dimensions) { return x.dim() == dimensions && x.numel() > 0 && element_of(x); }

bool matches(const Tensor& operand, const Tensor& x, at::IntArrayRef shape) {
  return operand.sizes() == shape && operand.scalar_type() == x.scalar_type() && operand.device() == x.device();
}

bool per_image(const Tensor& operand, const Tensor& x) { return matches(operand, x, {x.size(0), x.size(2)}); }

Tensor like(const Tensor& x, bool wanted = true) { return wanted ? x.new_empty(x.sizes()) : Tensor(); }

/// Room for sums over each run of tokens.
Tensor run_sums(const Tensor& x, bool wanted) {
  Shape shape = x.sizes().vec();
  shape[1] = grid(x).runs;
  return wanted ? at::zeros(shape, x.options().dtype(at::kFloat)) : Tensor();
}

Tensor total(const Tensor& sums, at::IntArrayRef axes) { return sums.defined() ? sums.sum(axes) : Tensor(); }

/// activation(gate) * x, where `x` may be undefined.
Tensor activated(const Tensor& gate, const Tensor& x, ops::Activation activation, const Settings& settings) {
  if (gate.dim() == 2) {
    const Tensor y = activated(gate.unsqueeze(0), x.defined() ? x.unsqueeze(0) : x, activation, settings);
    return y.defined() ? y.squeeze(0) : y;
  }
  if (!suits(gate, 3) || (x.defined() && !matches(x, gate, gate.sizes()))) return {};
  static_assert(static_cast<int>(Curve::silu) == static_cast<int>(ops::Activation::silu));
  const auto curve = static_cast<Curve>(activation);

  const auto make = [curve](const Tensors& from) {
    Tensor y = like(from[0]);
    launch(ActivateForward{grid(y), rows(from[0]), rows(from[1]), rows(y), curve}, y);
    return y;
  };
  const auto backward = [curve](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    Tensors result{like(gradient), like(gradient, pass.saved[1].defined())};
    launch(ActivateBackward{grid(gradient), rows(gradient), rows(pass.saved[0]), rows(pass.saved[1]), rows(result[0]),
                            rows(result[1]), curve},
           gradient);
    return result;
  };
  return with_backward({gate, x}, [&] {
    const Tensors from{with_whole_rows(gate), with_whole_rows(x)};
    return Forward{.outputs = {make(from)}, .saved = from, .backward = backward, .remake = settings.recipe(from, make)};
  })[0];
}

}  // namespace

Tensor activate(const ops::Activate& op, const Settings& settings) {
  return activated(op.x, {}, op.activation, settings);
}

Tensor gated_activation(const ops::GatedActivation& op, const Settings& settings) {
  return activated(op.gate, op.x, op.activation, settings);
}

Tensor rms_norm(const ops::RmsNorm& op, const Settings& settings) {
  const Tensor weight = op.weight.get();
  if ((!suits(op.x, 3) && !suits(op.x, 4)) || !matches(weight, op.x, op.x.size(-1))) return {};
  const auto epsilon = static_cast<float>(op.epsilon);

  const auto make = [epsilon, handle = op.weight](const Tensors& from) {
    const Tensor scale = with_whole_rows(handle.get());
    Tensor y = like(from[0]);
    launch(RmsNormForward{grid(y), rows(from[0]), rows(scale), rows(y), epsilon}, y);
    return y;
  };
  const auto backward = [epsilon, handle = op.weight](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    const Tensor& x = pass.saved[0];
    const Tensor scale = with_whole_rows(handle.get());
    const Tensor dx = like(x);
    const Tensor sums = run_sums(x, pass.wanted[1]);
    launch(RmsNormBackward{grid(x), rows(gradient), rows(x), rows(scale), rows(dx), rows(sums), epsilon}, x);
    return Tensors{dx, sums.defined() ? sums.flatten(0, -2).sum(0) : sums};
  };
  return with_backward({op.x, weight}, [&] {
    const Tensors from{with_whole_rows(op.x)};
    return Forward{.outputs = {make(from)}, .saved = from, .backward = backward, .remake = settings.recipe(from, make)};
  })[0];
}

Tensor norm_modulate(const ops::NormModulate& op, const Settings& settings) {
  if (!suits(op.x, 3) || !per_image(op.shift, op.x) || !per_image(op.scale, op.x)) return {};
  const auto epsilon = static_cast<float>(op.epsilon);

  const auto backward = [epsilon](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    const Tensor& x = pass.saved[0];
    const Tensor dx = like(x, pass.wanted[0]);
    const Tensor shift_sums = run_sums(x, pass.wanted[1] || pass.wanted[2]);
    const Tensor scale_sums = run_sums(x, shift_sums.defined());
    launch(NormModulateBackward{grid(x), rows(gradient), rows(x), rows(pass.saved[1]), rows(dx), rows(shift_sums),
                                rows(scale_sums), epsilon},
           x);
    return Tensors{dx, total(shift_sums, 1), total(scale_sums, 1)};
  };
  const auto make = [epsilon](const Tensors& from) {
    Tensor y = like(from[0]);
    launch(NormModulateForward{grid(y), rows(from[0]), rows(from[2]), rows(from[1]), rows(y), epsilon}, y);
    return y;
  };
  return with_backward({op.x, op.shift, op.scale}, [&] {
    const Tensors from{with_whole_rows(op.x), with_whole_rows(op.scale), with_whole_rows(op.shift)};
    return Forward{.outputs = {make(from)}, .saved = from, .backward = backward, .remake = settings.recipe(from, make)};
  })[0];
}

Tensor norm_rope(const ops::NormRope& op, const Settings& settings) {
  const Tensor weight = op.weight.get();
  if (!suits(op.x, 4) || op.x.size(3) % 2 != 0 || !weight.defined() || !matches(weight, op.x, op.x.size(3))) return {};
  if (op.rotation.sizes() != at::IntArrayRef{op.x.size(1), op.x.size(3)} || op.rotation.scalar_type() != at::kFloat ||
      op.rotation.device() != op.x.device() || op.rotation.requires_grad()) {
    return {};
  }
  const auto epsilon = static_cast<float>(op.epsilon);

  const auto backward = [epsilon, handle = op.weight](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    const Tensor& x = pass.saved[0];
    const Tensor scale = with_whole_rows(handle.get());
    const Tensor dx = like(x);
    const Tensor weight_sums = run_sums(x, pass.wanted[1]);
    launch(NormRopeBackward{grid(x), rows(gradient), rows(x), rows(scale), rows(pass.saved[1]), rows(dx),
                            rows(weight_sums), epsilon},
           x);
    return Tensors{dx, total(weight_sums, {0, 1, 2})};
  };
  const auto make = [epsilon, handle = op.weight](const Tensors& from) {
    const Tensor scale = with_whole_rows(handle.get());
    Tensor y = like(from[0]);
    launch(NormRopeForward{grid(y), rows(from[0]), rows(scale), rows(from[1]), rows(y), epsilon}, y);
    return y;
  };
  return with_backward({op.x, weight}, [&] {
    const Tensors from{with_whole_rows(op.x), with_whole_rows(op.rotation).unsqueeze(0)};
    return Forward{.outputs = {make(from)}, .saved = from, .backward = backward, .remake = settings.recipe(from, make)};
  })[0];
}

Tensor gated_residual(const ops::GatedResidual& op, const Settings& /*settings*/) {
  if (!suits(op.x, 3) || !per_image(op.gate, op.x) || !matches(op.y, op.x, op.x.sizes())) return {};

  const auto backward = [](const Backward& pass) {
    const Tensor gradient = with_whole_rows(pass.gradients[0]);
    const Tensor dy = like(gradient);
    const Tensor gate_sums = run_sums(gradient, pass.wanted[1]);
    launch(GatedResidualBackward{grid(dy), rows(gradient), rows(pass.saved[0]), rows(dy), rows(pass.saved[1]),
                                 rows(gate_sums)},
           dy);
    return Tensors{gradient, total(gate_sums, 1), dy};
  };
  return with_backward({op.x, op.gate, op.y}, [&] {
    const Tensor x = with_whole_rows(op.x);
    const Tensor gate = with_whole_rows(op.gate);
    const Tensor y = with_whole_rows(op.y);
    const Tensor sum = like(x);
    launch(GatedResidualForward{grid(x), rows(x), rows(gate), rows(y), rows(sum)}, x);
    return Forward{.outputs = {sum}, .saved = {gate, op.gate.requires_grad() ? y : Tensor()}, .backward = backward};
  })[0];
}

}  // namespace fused
