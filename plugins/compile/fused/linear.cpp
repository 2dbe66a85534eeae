// A linear layer and its LoRA as one autograd node. The adapter's product is accumulated into the base product, both
// ways, and its scale is folded into the products, so no tensor of the output's size is made twice.

#include <gesso/autograd.h>

#include "fused.h"

namespace fused {

using namespace gesso;

namespace {

enum Input : uint8_t { x_input, weight_input, bias_input, down_input, up_input, input_count };

Tensor as_matrix(const Tensor& x) { return x.reshape({-1, x.size(-1)}); }

Tensor scaled_product(const Tensor& left, const Tensor& right, double scale) {
  return left.new_empty({left.size(0), right.size(1)}).addmm_(left, right, 0, scale);
}

/// `pass.saved` is the input as a matrix, its scaled low-rank image, and the adapter's two matrices.
Tensors linear_backward(const Backward& pass, const Weight& weight, const Shape& x_shape, double scale) {
  const Tensor gradient = as_matrix(pass.gradients[0]);
  const Tensor& x = pass.saved[0];
  const Tensor& low = pass.saved[1];
  const auto type = gradient.scalar_type();

  Tensors result(input_count);
  Tensor low_gradient;
  if (low.defined()) low_gradient = scaled_product(gradient, pass.saved[3].to(type), scale);
  if (pass.wanted[x_input]) {
    const Tensor x_gradient = gradient.mm(weight.get());
    if (low.defined()) x_gradient.addmm_(low_gradient, pass.saved[2].to(type));
    result[x_input] = x_gradient.view(x_shape);
  }
  if (pass.wanted[weight_input]) result[weight_input] = gradient.t().mm(x);
  if (pass.wanted[bias_input]) result[bias_input] = gradient.sum(0);
  if (pass.wanted[down_input]) result[down_input] = low_gradient.t().mm(x);
  if (pass.wanted[up_input]) result[up_input] = gradient.t().mm(low);
  return result;
}

}  // namespace

Tensor linear(const ops::Linear& op) {
  const Tensor weight = op.weight.get();
  const Tensor bias = op.bias.get();
  const ops::Lora& lora = op.lora;
  return with_backward({op.x, weight, bias, lora.down, lora.up}, [&] {
    const Tensor x = as_matrix(op.x);
    const Tensor y = at::linear(x, weight, bias);
    Tensor low;
    if (lora.down.defined()) {
      low = scaled_product(x, lora.down.to(x.scalar_type()).t(), lora.scale);
      y.addmm_(low, lora.up.to(x.scalar_type()).t());
    }
    Shape shape = op.x.sizes().vec();
    shape.back() = y.size(1);
    const bool needs_x = op.weight.trainable() || lora.down.defined();
    return Forward{.outputs = {at::_unsafe_view(y, shape)},
                   .saved = {needs_x ? x.detach() : Tensor(), low, lora.down, lora.up},
                   .backward = [handle = op.weight, x_shape = op.x.sizes().vec(), scale = lora.scale](
                                   const Backward& pass) { return linear_backward(pass, handle, x_shape, scale); }};
  })[0];
}

}  // namespace fused
