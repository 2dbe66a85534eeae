// The ops whose arithmetic is a library's. They differ from the plain versions in what they save: no weight, and no
// tensor that is cheap to make again.

#include "fused.h"

namespace fused {

using namespace gesso;

namespace {

std::array<bool, 3> wanted(const Backward& pass) { return {pass.wanted[0], pass.wanted[1], pass.wanted[2]}; }

Tensors listed(const std::tuple<Tensor, Tensor, Tensor>& three) {
  return {std::get<0>(three), std::get<1>(three), std::get<2>(three)};
}

/// Only the CPU's library group norm works with the channels last.
at::MemoryFormat norm_layout(const Tensor& x) {
  return x.is_cpu() ? x.suggest_memory_format() : at::MemoryFormat::Contiguous;
}

/// A job is to convolve `x` and `filters` in one layout. Without a tuner that is the strategy's, to which filters
/// that are trained or swapped are brought each time.
at::MemoryFormat layout_for(const ops::Convolution& op, const Tensor& filters, const Settings& settings) {
  if (!settings.tuner || filters.is_meta())
    return settings.channels_last ? at::MemoryFormat::ChannelsLast : filters.suggest_memory_format();
  constexpr std::array layouts{at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast};
  const at::NoGradGuard no_grad;
  const auto in = [&](at::MemoryFormat layout) {
    return [&, layout] { at::conv2d(op.x.contiguous(layout), filters.contiguous(layout), {}, op.stride, op.padding); };
  };
  const std::string job = concat("convolution ", at::IntArrayRef(op.signature()), filters.strides());
  return layouts.at(
      settings.tuner->choose(job, {{"channels first", in(layouts[0])}, {"channels last", in(layouts[1])}}));
}

}  // namespace

Tensor convolution(const ops::Convolution& op, const Settings& settings) {
  const Tensor filters = op.weight.get();
  const Tensor bias = op.bias.get();
  const at::MemoryFormat layout = layout_for(op, filters, settings);
  const auto backward = [handle = op.weight, shape = op.x.sizes().vec(), layout, stride = op.stride,
                         padding = op.padding](const Backward& pass) {
    const Tensor& gradient = pass.gradients[0];
    const Tensor x =
        pass.saved[0].defined() ? pass.saved[0].contiguous(layout) : at::empty(shape, gradient.options(), layout);
    return listed(at::convolution_backward(gradient.contiguous(layout), x, handle.get().contiguous(layout),
                                           at::IntArrayRef{gradient.size(1)}, {stride, stride}, {padding, padding},
                                           {1, 1}, false, {0, 0}, 1, wanted(pass)));
  };
  return with_backward({op.x, filters, bias}, [&] {
    return Forward{
        .outputs = {at::conv2d(op.x.contiguous(layout), filters.contiguous(layout), bias, op.stride, op.padding)},
        .saved = {op.weight.trainable() ? op.x : Tensor()},
        .backward = backward};
  })[0];
}

Tensor library_layer_norm(const ops::LayerNorm& op, const Settings& settings) {
  const auto normalise = [weight = op.weight, bias = op.bias, epsilon = op.epsilon](const Tensor& x) {
    return at::native_layer_norm(x, x.size(-1), weight.get(), bias.get(), epsilon);
  };
  const auto backward = [weight = op.weight, bias = op.bias](const Backward& pass) {
    const auto [x, mean, rstd] = unpack<3>(pass.saved);
    return listed(at::native_layer_norm_backward(pass.gradients[0].contiguous(), x, x.size(-1), mean, rstd,
                                                 weight.get(), bias.get(), wanted(pass)));
  };
  return with_backward({op.x, op.weight.get(), op.bias.get()}, [&] {
    const Tensor x = op.x.contiguous();
    const auto [y, mean, rstd] = normalise(x);
    return Forward{
        .outputs = {y},
        .saved = {x, mean, rstd},
        .backward = backward,
        .remake = settings.recipe({x}, [normalise](const Tensors& from) { return std::get<0>(normalise(from[0])); })};
  })[0];
}

Tensor library_group_norm(const ops::GroupNorm& op, const Settings& settings) {
  if (op.x.dim() != 4) return {};
  const auto normalise = [weight = op.weight, bias = op.bias, groups = op.groups,
                          epsilon = op.epsilon](const Tensor& x) {
    return at::native_group_norm(x, weight.get(), bias.get(), x.size(0), x.size(1), x.size(2) * x.size(3), groups,
                                 epsilon);
  };
  const auto finish = [silu = op.silu](Tensor normed) { return silu ? at::silu_(normed) : normed; };
  const auto backward = [normalise, weight = op.weight, groups = op.groups, silu = op.silu](const Backward& pass) {
    const auto [x, mean, rstd] = unpack<3>(pass.saved);
    const Tensor gradient = silu ? at::silu_backward(pass.gradients[0], std::get<0>(normalise(x))) : pass.gradients[0];
    return listed(at::native_group_norm_backward(gradient.contiguous(norm_layout(x)), x, mean, rstd, weight.get(),
                                                 x.size(0), x.size(1), x.size(2) * x.size(3), groups, wanted(pass)));
  };
  return with_backward({op.x, op.weight.get(), op.bias.get()}, [&] {
    const Tensor x = op.x.contiguous(norm_layout(op.x));
    const auto [normed, mean, rstd] = normalise(x);
    return Forward{
        .outputs = {finish(normed)},
        .saved = {x, mean, rstd},
        .backward = backward,
        .remake = settings.recipe({x}, [=](const Tensors& from) { return finish(std::get<0>(normalise(from[0]))); })};
  })[0];
}

Tensor concatenate(const ops::Concat& op, const Settings& settings) {
  Shape lengths;
  for (const Tensor& part : op.parts) lengths.push_back(part.size(op.axis));
  const auto join = [axis = op.axis](const Tensors& parts) { return at::cat(parts, axis).contiguous(); };
  return with_backward(op.parts, [&] {
    return Forward{.outputs = {join(op.parts)},
                   .backward = [lengths, axis = op.axis](
                                   const Backward& pass) { return pass.gradients[0].split_with_sizes(lengths, axis); },
                   .remake = settings.recipe(op.parts, join)};
  })[0];
}

}  // namespace fused
