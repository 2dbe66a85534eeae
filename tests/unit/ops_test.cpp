#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/network.h>
#include <gesso/runtime/op_table.h>

#include "support.h"

using namespace gesso;

namespace {

template <class Op>
Kernel plain_as_kernel() {
  return make_kernel<Op>("plain", [](const Op& op) { return op.plain(); });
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
  CHECK(kernels.size() == 4);
  for (const Kernel& kernel : kernels) {
    for (const at::ScalarType type :
         {at::kFloat, device.compute_type(device.get().is_cpu() ? std::optional("bf16") : std::nullopt), at::kHalf}) {
      int taken = 0;
      for (uint64_t seed = 0; seed < trials; ++seed) {
        const auto fault = try_kernel(counting(kernel, taken), at::device(device.get()).dtype(type), seed);
        CHECK_MESSAGE(!fault, kernel.op, " in ", name_of(type), " with seed ", seed, ": ", fault.value_or(""));
      }
      CHECK(taken == trials);
    }
  }
}

TEST_CASE("the trial can be passed for every op") {
  for (const Kernel& kernel :
       {plain_as_kernel<ops::Linear>(), plain_as_kernel<ops::Convolution>(), plain_as_kernel<ops::Attention>(),
        plain_as_kernel<ops::LayerNorm>(), plain_as_kernel<ops::RmsNorm>(), plain_as_kernel<ops::GroupNorm>(),
        plain_as_kernel<ops::NormModulate>(), plain_as_kernel<ops::NormRope>(), plain_as_kernel<ops::GatedActivation>(),
        plain_as_kernel<ops::GatedResidual>()}) {
    CHECK_MESSAGE(trusted_kernels({kernel}, at::device(test::device().get()).dtype(at::kFloat)).size() == 1, kernel.op);
  }
}

TEST_CASE("a frozen layer fetches its weight again in backward, and keeps no copy") {
  for (const std::string strategy : {"eager", "fused"}) {
    CAPTURE(strategy);
    const ActiveKernels active(test::kernels_of(strategy));
    const auto options = at::device(test::device().get());
    const auto matrix = std::make_shared<WeightState>(WeightState{.value = at::randn({5, 7}, options)});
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

TEST_SUITE_END();
