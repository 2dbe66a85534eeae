// A linear layer and its LoRAs as one autograd node.

#include "linear.h"

namespace fused {

using namespace gesso;

namespace {

enum Input : uint8_t { x_input, weight_input, bias_input };

/// On a GPU the adapters' term is written first, since the large product then hides the time of reading it.
Tensor product(const Tensor& x, const Tensor& weight, const Tensor& bias, const Addend& addend, Tensor room,
               const Settings& settings) {
  if (x.is_cpu() || settings.tuner || (!addend.low.defined() && !room.defined()))
    return addend.added_to(library_product(x, weight, bias, settings));
  if (!addend.low.defined()) return at::mm_out(room, x, weight.t());
  const Tensor term =
      room.defined() ? at::mm_out(room, addend.low, addend.factor) : at::linear(addend.low, addend.factor.t(), bias);
  return term.addmm_(x, weight.t());
}

/// `pass.saved` is the input, and its low-rank images.
Tensors linear_backward(const Backward& pass, const Products& products, const Loras& loras, const Shape& x_shape,
                        const GradientRoom& room) {
  const Tensor& given = pass.gradients[0];
  const Tensor gradient = given.is_cpu() && given.stride(-1) != 1 ? given.contiguous() : given;
  const Tensor place = room.take();
  const auto [dx, of_loras] =
      loras.backward(gradient, pass.saved[0], pass.saved[1], pass.wanted[x_input] ? &products : nullptr,
                     place.defined() && place.is_contiguous() ? as_matrix(place) : Tensor());
  Tensors result{pass.wanted[x_input] ? dx.view(x_shape) : Tensor(),
                 pass.wanted[weight_input] ? as_matrix(gradient).t().mm(as_matrix(pass.saved[0])) : Tensor(),
                 pass.wanted[bias_input] ? as_matrix(gradient).sum(0) : Tensor()};
  result.insert(result.end(), of_loras.begin(), of_loras.end());
  result.resize(pass.wanted.size());
  return result;
}

}  // namespace

Tensor linear_with(const ops::Linear& op, const Products& products, const Settings& settings) {
  const Tensor bias = op.bias.get();
  const Tensor trained = op.weight.trainable() ? op.weight.get() : Tensor();
  Tensors inputs{op.x, trained, bias};
  for (const ops::Lora& lora : op.loras) inputs.insert(inputs.end(), {lora.down, lora.up});
  const auto copied = copied_loras(op, settings);
  const auto loras = copied ? copied : separate_loras(op);
  const GradientRoom room(op.x);

  const auto compute = [&] {
    const auto with_trained = [&](const Tensor& x, const Tensor& added, const Addend& addend) {
      return addend.added_to(at::linear(x, trained, added));
    };
    Tensors results = loras->forward(op.x, bias, trained.defined() ? Products{with_trained} : products);
    Shape shape = op.x.sizes().vec();
    shape.back() = results[0].size(1);
    results[0] = at::_unsafe_view(results[0], shape);
    return results;
  };
  const Shape& shape = op.weight.shape();
  const bool result_is_small = shape[0] <= shape[1] || op.x.numel() <= few_tokens * shape[1];
  return with_backward(inputs, [&] {
    const auto [y, low] = unpack<2>(result_is_small ? worth_keeping(compute) : compute());
    return Forward{.outputs = {y},
                   .saved = {trained.defined() || !op.loras.empty() ? op.x : Tensor(), low},
                   .backward = [products, loras, room, x_shape = op.x.sizes().vec()](const Backward& pass) {
                     return linear_backward(pass, products, *loras, x_shape, room);
                   }};
  })[0];
}

Tensor linear(const ops::Linear& op, const Settings& settings) {
  const Weight& weight = op.weight;
  const auto forward = [=](const Tensor& x, const Tensor& bias, const Addend& addend) {
    if (settings.own_kernels && weight.is_eight_bit() && x.size(0) <= few_tokens && x.numel() > 0)
      return addend.added_to(few_tokens_product(x, weight, bias));
    return product(x, weight.get(), bias, addend, {}, settings);
  };
  const auto backward = [=](const Tensor& gradient, const Addend& addend, const Tensor& room) {
    return product(gradient, weight.get().t(), {}, addend, room, settings);
  };
  return linear_with(op, {forward, backward}, settings);
}

}  // namespace fused
