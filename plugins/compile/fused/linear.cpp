// A linear layer and its LoRAs as one autograd node. The adapters' products are accumulated into the base product, both
// ways, so no tensor of the output's size is made twice.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "fused.h"

namespace fused {

using namespace gesso;

namespace {

enum Input : uint8_t { x_input, weight_input, bias_input, first_adapter_input };

Tensor as_matrix(const Tensor& x) { return x.reshape({-1, x.size(-1)}); }

Tensor by_onednn(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  using Signature = Tensor(const Tensor&, const Tensor&, const std::optional<Tensor>&, std::string_view,
                           c10::List<std::optional<at::Scalar>>, std::optional<std::string_view>);
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "").typed<Signature>();
  return op.call(x, weight, bias.defined() ? std::optional(bias) : std::nullopt, "none",
                 c10::List<std::optional<at::Scalar>>(), std::nullopt);
}

Tensor by_cublaslt(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto restore = c10::make_scope_exit(
      [usual = at::globalContext().blasPreferredBackend()] { at::globalContext().setBlasPreferredBackend(usual); });
  at::globalContext().setBlasPreferredBackend(at::BlasBackend::Cublaslt);
  return at::linear(x, weight, bias);
}

/// MKL passes over its best kernels on AMD's processors. But with only AVX2, oneDNN is up to 40% slower than it for
/// few rows and a transposed weight, which is what backward has.
bool prefers_onednn([[maybe_unused]] const Tensor& x, [[maybe_unused]] const Tensor& weight) {
#ifdef __x86_64__
  constexpr int64_t few_rows = 256;
  return __builtin_cpu_is("amd") &&
         (__builtin_cpu_supports("avx512f") || weight.is_contiguous() || x.size(0) > few_rows);
#else
  return false;
#endif
}

/// at::linear on matrices, by the faster library.
Tensor product(const Tensor& x, const Tensor& weight, const Tensor& bias, const Settings& settings) {
  constexpr int64_t worth_choosing = 1 << 22;
  const bool has_onednn = x.is_cpu() && x.scalar_type() == at::kFloat && at::hasMKLDNN() &&
                          (weight.is_contiguous() || weight.t().is_contiguous());
  if ((!has_onednn && !x.is_cuda()) || x.numel() * weight.size(0) < worth_choosing) return at::linear(x, weight, bias);
  auto* const other = has_onednn ? by_onednn : by_cublaslt;
  bool takes_other = has_onednn && prefers_onednn(x, weight);
  if (settings.tuner) {
    const std::string job =
        concat("linear ", x.scalar_type(), x.sizes(), weight.sizes(), weight.strides(), bias.defined());
    takes_other =
        settings.tuner->choose(job, {{"blas", [&] { at::linear(x, weight, bias); }},
                                     {has_onednn ? "onednn" : "cublaslt", [&] { other(x, weight, bias); }}}) == 1;
  }
  return takes_other ? other(x, weight, bias) : at::linear(x, weight, bias);
}

/// The adapters of one layer. They share one product with the input, whose columns are their low-rank images.
class Adapters {
 public:
  explicit Adapters(std::vector<ops::Lora> loras) : loras_(std::move(loras)) {}

  bool empty() const { return loras_.empty(); }

  Tensor downs(at::ScalarType type) const {
    Tensors all;
    for (const ops::Lora& lora : loras_) all.push_back(lora.down);
    return (all.size() == 1 ? all[0] : at::cat(all)).to(type);
  }

  /// Calls `visit` with each adapter's index, the adapter, and the start of its low-rank columns.
  template <class Visit>
  void each(const Visit& visit) const {
    int64_t column = 0;
    for (size_t i = 0; i < loras_.size(); column += loras_[i++].down.size(0)) visit(i, loras_[i], column);
  }

 private:
  std::vector<ops::Lora> loras_;
};

Tensor own_rows(const Tensor& y, const ops::Lora& lora) { return y.narrow(1, lora.first_row, lora.up.size(0)); }
Tensor own_rank(const Tensor& low, const ops::Lora& lora, int64_t column) {
  return low.narrow(1, column, lora.down.size(0));
}

/// `pass.saved` is the input, and its low-rank images.
Tensors linear_backward(const Backward& pass, const Products& products, const Adapters& adapters,
                        const Shape& x_shape) {
  const Tensor gradient = as_matrix(pass.gradients[0]).contiguous();
  const Tensor x = pass.saved[0].defined() ? as_matrix(pass.saved[0]) : Tensor();
  const Tensor& low = pass.saved[1];
  const auto type = gradient.scalar_type();

  Tensors result(pass.wanted.size());
  if (pass.wanted[x_input]) result[x_input] = products.backward(gradient).view(x_shape);
  if (pass.wanted[weight_input]) result[weight_input] = gradient.t().mm(x);
  if (pass.wanted[bias_input]) result[bias_input] = gradient.sum(0);
  if (adapters.empty()) return result;

  const Tensor low_gradient = at::empty_like(low);
  adapters.each([&](size_t i, const ops::Lora& lora, int64_t column) {
    own_rank(low_gradient, lora, column).addmm_(own_rows(gradient, lora), lora.up.to(type), 0, lora.scale);
    result[first_adapter_input + 2 * i + 1] =
        low.new_empty(lora.up.sizes()).addmm_(own_rows(gradient, lora).t(), own_rank(low, lora, column), 0, lora.scale);
  });
  if (pass.wanted[x_input]) as_matrix(result[x_input]).addmm_(low_gradient, adapters.downs(type));
  const Tensor downs_gradient = low_gradient.t().mm(x);
  adapters.each([&](size_t i, const ops::Lora& lora, int64_t column) {
    result[first_adapter_input + 2 * i] = downs_gradient.narrow(0, column, lora.down.size(0));
  });
  return result;
}

}  // namespace

Tensor linear_with(const ops::Linear& op, const Tensor& trained_weight, const Products& products) {
  const Tensor bias = op.bias.get();
  Tensors inputs{op.x, trained_weight, bias};
  for (const ops::Lora& lora : op.loras) inputs.insert(inputs.end(), {lora.down, lora.up});
  return with_backward(inputs, [&] {
    const Adapters adapters(op.loras);
    const Tensor x = as_matrix(op.x);
    const Tensor y = trained_weight.defined() ? at::linear(x, trained_weight, bias) : products.forward(x, bias);
    const Tensor low = adapters.empty() ? Tensor() : at::linear(x, adapters.downs(x.scalar_type()));
    adapters.each([&](size_t /*index*/, const ops::Lora& lora, int64_t column) {
      own_rows(y, lora).addmm_(own_rank(low, lora, column), lora.up.to(x.scalar_type()).t(), 1, lora.scale);
    });
    Shape shape = op.x.sizes().vec();
    shape.back() = y.size(1);
    return Forward{.outputs = {at::_unsafe_view(y, shape)},
                   .saved = {trained_weight.defined() || !adapters.empty() ? op.x : Tensor(), low},
                   .backward = [products, adapters, x_shape = op.x.sizes().vec()](const Backward& pass) {
                     return linear_backward(pass, products, adapters, x_shape);
                   }};
  })[0];
}

Tensor linear(const ops::Linear& op, const Settings& settings) {
  const Weight& weight = op.weight;
  return linear_with(
      op, weight.trainable() ? weight.get() : Tensor(),
      {.forward = [=](const Tensor& x, const Tensor& bias) { return product(x, weight.get(), bias, settings); },
       .backward = [=](const Tensor& gradient) { return product(gradient, weight.get().t(), {}, settings); }});
}

}  // namespace fused
