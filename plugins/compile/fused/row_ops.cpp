// Connects the row kernels to tensors and to autograd.

#include <ATen/DeviceAccelerator.h>
#include <gesso/autograd.h>

#include "fused.h"
#include "launch.h"

namespace fused {

using namespace gesso;

namespace {

std::optional<Element> element_of(const Tensor& x) {
  switch (x.scalar_type()) {
    case at::kFloat: return Element::fp32;
    case at::kBFloat16: return Element::bf16;
    case at::kHalf: return Element::fp16;
    default: return std::nullopt;
  }
}

bool suits(const Tensor& x, int64_t dimensions) { return x.dim() == dimensions && x.numel() > 0 && element_of(x); }

bool matches(const Tensor& operand, const Tensor& x, at::IntArrayRef shape) {
  return operand.sizes() == shape && operand.scalar_type() == x.scalar_type() && operand.device() == x.device();
}

bool per_picture(const Tensor& operand, const Tensor& x) { return matches(operand, x, {x.size(0), x.size(2)}); }

/// On meta tensors nothing is launched, and all that is allocated around the launch is still counted.
void launch(const RowKernel& kernel, const Tensor& x) {
  const Element element = element_of(x).value_or(Element::fp32);
  if (x.is_cpu()) launch_cpu(kernel, element);
  if constexpr (has_cuda_kernels) {
    if (!x.is_cuda()) return;
    const at::DeviceIndex device = x.device().index();
    launch_cuda(kernel, element, device, at::accelerator::getCurrentStream(device).native_handle());
  }
}

/// A copy only if the rows are not contiguous.
Tensor with_whole_rows(const Tensor& x) { return x.stride(-1) == 1 ? x : x.contiguous(); }

/// For [D], [B, D], [B, T, D] or [B, T, H, D].
Rows rows(const Tensor& x) {
  if (!x.defined()) return {};
  const auto stride = [&](int64_t axis) { return axis + 1 < x.dim() ? x.stride(axis) : 0; };
  return {.data = x.is_meta() ? nullptr : x.data_ptr(),
          .batch_stride = stride(0),
          .token_stride = stride(1),
          .head_stride = stride(2)};
}

Grid grid(const Tensor& x) {
  return {.batches = x.size(0),
          .tokens = x.size(1),
          .heads = x.dim() == 4 ? x.size(2) : 1,
          .width = static_cast<int>(x.size(-1))};
}

Tensor like(const Tensor& x, bool wanted = true) { return wanted ? x.new_empty(x.sizes()) : Tensor(); }

/// Room for sums over each run of tokens.
Tensor run_sums(const Tensor& x, bool wanted) {
  Shape shape = x.sizes().vec();
  shape[1] = grid(x).runs;
  return wanted ? at::zeros(shape, x.options().dtype(at::kFloat)) : Tensor();
}

Tensor total(const Tensor& sums, at::IntArrayRef axes) { return sums.defined() ? sums.sum(axes) : Tensor(); }

}  // namespace

Tensor norm_modulate(const ops::NormModulate& op) {
  if (!suits(op.x, 3) || !per_picture(op.shift, op.x) || !per_picture(op.scale, op.x)) return {};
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
  return with_backward({op.x, op.shift, op.scale}, [&] {
    const Tensor x = with_whole_rows(op.x);
    const Tensor shift = with_whole_rows(op.shift);
    const Tensor scale = with_whole_rows(op.scale);
    const Tensor y = like(x);
    launch(NormModulateForward{grid(x), rows(x), rows(shift), rows(scale), rows(y), epsilon}, x);
    return Forward{.outputs = {y}, .saved = {x, scale}, .backward = backward};
  })[0];
}

Tensor norm_rope(const ops::NormRope& op) {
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
  return with_backward({op.x, weight}, [&] {
    const Tensor x = with_whole_rows(op.x);
    const Tensor scale = with_whole_rows(weight);
    const Tensor rotation = with_whole_rows(op.rotation).unsqueeze(0);
    const Tensor y = like(x);
    launch(NormRopeForward{grid(x), rows(x), rows(scale), rows(rotation), rows(y), epsilon}, x);
    return Forward{.outputs = {y}, .saved = {x, rotation}, .backward = backward};
  })[0];
}

Tensor gated_residual(const ops::GatedResidual& op) {
  if (!suits(op.x, 3) || !per_picture(op.gate, op.x) || !matches(op.y, op.x, op.x.sizes())) return {};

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
