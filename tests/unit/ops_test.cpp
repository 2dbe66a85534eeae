#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/network.h>
#include <gesso/runtime/op_table.h>
#include <torch/csrc/autograd/autograd.h>

#include <set>

#include "support.h"

using namespace gesso;

namespace {

template <class Op>
Kernel plain_as_kernel() {
  return make_kernel<Op>("plain", [](const Op& op) { return op.plain(); });
}

std::vector<Kernel> every_op() {
  using namespace ops;
  return {plain_as_kernel<ops::Linear>(),    plain_as_kernel<Convolution>(),     plain_as_kernel<Attention>(),
          plain_as_kernel<ops::LayerNorm>(), plain_as_kernel<ops::RmsNorm>(),    plain_as_kernel<ops::GroupNorm>(),
          plain_as_kernel<NormModulate>(),   plain_as_kernel<NormRope>(),        plain_as_kernel<Activate>(),
          plain_as_kernel<Concat>(),         plain_as_kernel<GatedActivation>(), plain_as_kernel<GatedResidual>()};
}

Kernel labelled(const std::string& label, const std::vector<Kernel>& kernels) {
  return *std::ranges::find(kernels, label, &Kernel::label);
}

/// Counts the calls that a kernel takes rather than passes on.
Kernel counting(Kernel kernel, int& taken) {
  kernel.fast = [fast = kernel.fast, &taken](const void* op) {
    Tensor result = fast(op);
    taken += result.defined() ? 1 : 0;
    return result;
  };
  return kernel;
}

}  // namespace

TEST_SUITE_BEGIN("ops");

TEST_CASE("each fused kernel agrees with its plain version, in value and gradient, on odd shapes and strides") {
  constexpr int trials = 60;
  const Device device = test::device();
  const std::vector<Kernel> kernels = test::kernels_of("fused");
  std::set<std::string> covered;
  for (const Kernel& kernel : kernels) covered.insert(kernel.op);
  CHECK(covered.size() == every_op().size());
  for (const Kernel& kernel : kernels) {
    for (const at::ScalarType type :
         {at::kFloat, device.compute_type(device.get().is_cpu() ? std::optional("bf16") : std::nullopt), at::kHalf}) {
      int taken = 0;
      for (uint64_t seed = 0; seed < trials; ++seed) {
        const auto fault = try_kernel(counting(kernel, taken), at::device(device.get()).dtype(type), seed);
        CHECK_MESSAGE(!fault, kernel.op, " in ", name_of(type), " with seed ", seed, ": ", fault.value_or(""));
      }
      // Only the last back end of attention takes every mask and type.
      CHECK_MESSAGE((taken == trials || (kernel.probes_itself && (taken > 0 || type == at::kFloat))), name_of(kernel));
    }
  }
}

TEST_CASE("the trial can be passed for every op") {
  for (const Kernel& kernel : every_op()) {
    CHECK_MESSAGE(trusted_kernels({kernel}, at::device(test::device().get()).dtype(at::kFloat)).size() == 1, kernel.op);
  }
}

TEST_CASE("a frozen layer fetches its weight again in backward, and keeps no copy") {
  for (const std::string strategy : {"eager", "fused"}) {
    CAPTURE(strategy);
    const ActiveKernels active(test::kernels_of(strategy));
    const auto options = at::device(test::device().get());
    const auto matrix =
        std::make_shared<WeightState>(WeightState{.shape = {5, 7}, .value = at::randn({5, 7}, options)});
    const Tensor x = at::randn({3, 7}, options).requires_grad_();
    const Tensor y = ops::run(ops::Linear{.x = x, .weight = Weight(matrix)});

    // As when a weight is offloaded, its buffer is recycled, and it comes back somewhere else.
    const Tensor recycled = std::exchange(matrix->value, matrix->value.clone());
    CHECK(recycled.storage().use_count() == 1);
    recycled.fill_(NAN);
    y.sum().backward();
    CHECK(test::relative_error(x.grad(), matrix->value.sum(0).expand({3, 7})) < 1e-6);
  }
}

TEST_CASE("attention in several chunks is the plain attention") {
  const auto options = at::device(test::device().get());
  const Kernel chunked = labelled("chunked", test::kernels_of("fused"));
  const Tensors qkv = at::randn({3, 1, 1100, 4, 8}, options).requires_grad_().unbind();
  const ops::Attention op{.q = qkv[0], .k = qkv[1], .v = qkv[2], .causal = true};
  const auto with_gradients = [&](const Tensor& y) {
    return at::stack(torch::autograd::grad({y.square().sum()}, qkv));
  };
  CHECK(test::relative_error(with_gradients(chunked.fast(&op)), with_gradients(op.plain())) < 1e-5);
}

TEST_CASE("a product in 8 bits is that of the rounded weight and the rounded tokens, both ways") {
  const Device device = test::device();
  for (const auto& [format, name, top] : {std::tuple(Format::int8, "int8", 127), {Format::fp8, "fp8", 448}}) {
    const int capability = device.platform(at::kFloat, {}).capability;
    if (format == Format::fp8 && capability > 0 && capability < 89) continue;
    const Kernel kernel = labelled("8-bit", test::kernels_of("fused", {{"matmul", name}}));
    const Stored stored = empty_quantized({48, 320}, format, device.get());
    quantize(at::randn({48, 320}, at::device(device.get())), format, stored);
    const auto rounded = [&, top = top](const Tensor& x) {
      const Tensor scale = x.abs().amax(1, true) / top;
      return (stored.values.is_floating_point() ? (x / scale).to(at::kFloat8_e4m3fn).to(at::kFloat)
                                                : (x / scale).round()) *
             scale;
    };
    const auto matrix = std::make_shared<WeightState>(
        WeightState{.shape = {48, 320}, .value = stored.values, .format = format, .scales = stored.scales});
    const Tensor x = (at::randn({33, 320}).exp() * at::randn({33, 320})).to(device.get()).requires_grad_();
    const Tensor gradient = at::randn({33, 48}, x.options());
    const ops::Linear op{.x = x, .weight = Weight(matrix)};
    const Tensor y = kernel.fast(&op);
    y.backward(gradient);
    CHECK(test::relative_error(y, rounded(x.detach()).mm(Weight(matrix).get().t())) < 1e-3);
    CHECK(test::relative_error(x.grad(), rounded(gradient * stored.scales.t()).mm(stored.values.to(at::kFloat))) <
          1e-3);
  }
}

TEST_CASE("a result that is cheap to make again is not kept for backward, unless it was changed") {
  const ActiveKernels active(test::kernels_of("fused"));
  const auto options = at::device(test::device().get());
  const Tensor x = at::randn({2, 9, 12}, options).requires_grad_();
  const auto matrix =
      std::make_shared<WeightState>(WeightState{.shape = {5, 6}, .value = at::randn({5, 6}, options).requires_grad_()});
  matrix->leaf = matrix->value;
  for (const bool changed : {false, true}) {
    const Tensor hidden = ops::activate(x, ops::Activation::silu);
    if (changed) hidden.mul_(2);
    const Tensor y = ops::run(ops::Linear{.x = hidden.slice(2, 6), .weight = Weight(matrix)});
    CHECK((hidden.storage().use_count() > 1) == changed);
    CHECK(test::relative_error(torch::autograd::grad({y.sum()}, {matrix->leaf})[0],
                               hidden.slice(2, 6).sum(at::IntArrayRef{0, 1}).expand({5, 6})) < 1e-6);
  }
}

TEST_CASE("a meta trace counts bytes and FLOPs, forward and backward") {
  const MetaTrace trace;
  const Tensor x = at::empty({10, 20}, at::kMeta).requires_grad_();
  const Tensor weight = at::empty({30, 20}, at::kMeta);
  CHECK(trace.live_bytes() == 4 * (200 + 600));
  at::linear(x, weight).sum().backward();
  CHECK(trace.flops() == 2 * (2 * 10 * 20 * 30));
  CHECK(trace.live_bytes() == 4 * (200 + 600 + 200));
  CHECK(trace.peak_bytes() >= 4 * (200 + 600 + 300));
}

TEST_CASE("LibTorch knows the settings that cap a GPU's allocator") { CHECK_NOTHROW(configure_gpu_allocator(1)); }

TEST_SUITE_END();
