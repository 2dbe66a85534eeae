// Which library multiplies two matrices, and which way round.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "cpu_product.h"
#include "linear.h"

namespace fused {

using namespace gesso;

namespace {

struct Way {
  const char* name;
  Tensor (*multiply)(const Tensor& x, const Tensor& weight, const Tensor& bias);
};

Tensor by_blas(const Tensor& x, const Tensor& weight, const Tensor& bias) { return at::linear(x, weight, bias); }

Tensor by_blas_transposed(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor y = weight.mm(x.t()).t().contiguous();
  return bias.defined() ? y.add_(bias) : y;
}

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

constexpr Way blas{"blas", by_blas}, transposed{"blas transposed", by_blas_transposed}, onednn{"onednn", by_onednn},
    own{"own", cpu_product}, cublaslt{"cublaslt", by_cublaslt};

/// MKL passes over its best kernels on AMD's processors. On Intel's, oneDNN is 5 to 30% faster forward for as many
/// tokens as a caption or a small image has.
Way usual_way([[maybe_unused]] const Tensor& x, [[maybe_unused]] const Tensor& weight, [[maybe_unused]] bool large) {
#ifdef __x86_64__
  const bool amd = __builtin_cpu_is("amd");
  const bool short_forward = weight.is_contiguous() && x.size(0) >= 40 && x.size(0) <= 256;
  if (__builtin_cpu_supports("avx512f")) return large && (amd || short_forward) ? onednn : blas;
  if (amd && suits_cpu_product(x, weight)) return own;
#endif
  return blas;
}

}  // namespace

Tensor library_product(const Tensor& x, const Tensor& weight, const Tensor& bias, const Settings& settings) {
  constexpr int64_t worth_choosing = 1 << 22;
  const bool has_onednn = x.is_cpu() && x.scalar_type() == at::kFloat && at::hasMKLDNN() &&
                          (weight.is_contiguous() || weight.t().is_contiguous());
  if (!has_onednn && !x.is_cuda()) return at::linear(x, weight, bias);
  const bool large = x.numel() * weight.size(0) >= worth_choosing;
  if (!settings.tuner || !large) return (has_onednn ? usual_way(x, weight, large) : blas).multiply(x, weight, bias);

  std::vector<Way> ways = has_onednn ? std::vector{blas, onednn, transposed} : std::vector{blas, cublaslt};
  if (suits_cpu_product(x, weight)) ways.push_back(own);
  std::vector<Tuner::Candidate> candidates;
  candidates.reserve(ways.size());
  for (const Way& way : ways) candidates.push_back({way.name, [&] { way.multiply(x, weight, bias); }});
  const std::string job =
      concat("linear ", x.scalar_type(), x.sizes(), weight.sizes(), weight.strides(), bias.defined());
  return ways.at(settings.tuner->choose(job, candidates)).multiply(x, weight, bias);
}

}  // namespace fused
