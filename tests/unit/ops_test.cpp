#include <gesso/runtime/meta_trace.h>
#include <gesso/runtime/network.h>
#include <gesso/runtime/op_table.h>
#include <torch/csrc/autograd/autograd.h>

#include <cfenv>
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
  return {plain_as_kernel<ops::Linear>(),    plain_as_kernel<Convolution>(),      plain_as_kernel<Attention>(),
          plain_as_kernel<ops::LayerNorm>(), plain_as_kernel<ops::RmsNorm>(),     plain_as_kernel<ops::GroupNorm>(),
          plain_as_kernel<NormModulate>(),   plain_as_kernel<NormRope>(),         plain_as_kernel<Activate>(),
          plain_as_kernel<Concat>(),         plain_as_kernel<GatedActivation>(),  plain_as_kernel<GatedResidual>(),
          plain_as_kernel<RmsModulate>(),    plain_as_kernel<SigmoidGate>(),      plain_as_kernel<Residual>(),
          plain_as_kernel<JointAttention>(), plain_as_kernel<ConcatActivation>(), plain_as_kernel<Dequantize>()};
}

Kernel labelled(const std::string& label, const std::vector<Kernel>& kernels) {
  return *std::ranges::find(kernels, label, &Kernel::label);
}

/// Gives an op's example rows of one width, by answering its widest question with that.
class OfWidth final : public Trial {
 public:
  OfWidth(Trial& inner, int64_t width) : inner_(inner), width_(width) {}

  int64_t between(int64_t low, int64_t high) override {
    const int64_t drawn = inner_.between(low, high);
    if (high >= 70) return width_;
    return high >= 19 ? low + drawn % 11 : drawn;  // tokens, which cost time and show no more
  }
  Tensor input(const Shape& shape) override { return inner_.input(shape); }
  Tensor parameter(const Shape& shape) override { return inner_.parameter(shape); }
  Tensor constant(const Shape& shape) override { return inner_.constant(shape); }
  Weight weight(const Shape& shape) override { return inner_.weight(shape); }

 private:
  Trial& inner_;
  int64_t width_;
};

std::array<at::ScalarType, 3> types_of(const Device& device) {
  return {at::kFloat, device.compute_type(device.get().is_cpu() ? std::optional("bf16") : std::nullopt), at::kHalf};
}

bool has_fp8(const Device& device) {
  const int capability = device.platform(at::kFloat, {}).capability;
  return capability == 0 || capability >= 89;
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
    for (const at::ScalarType type : types_of(device)) {
      const auto [taken, fault] = try_kernel(kernel, at::device(device.get()).dtype(type), trials);
      CHECK_MESSAGE(!fault, kernel.op, " in ", name_of(type), ": ", fault.value_or(""));
      // Only the last back end of attention takes every mask and type.
      CHECK_MESSAGE((taken == trials || (kernel.probes_itself && (taken > 0 || type == at::kFloat))), name_of(kernel));
    }
  }
}

TEST_CASE("own kernels: each for rows agrees with its plain version, at widths around a warp's and a block's") {
  using namespace ops;
  const std::set on_rows{ops::RmsNorm::name,   NormModulate::name, NormRope::name,    ops::LayerNorm::name,
                         Residual::name,       RmsModulate::name,  SigmoidGate::name, ConcatActivation::name,
                         JointAttention::name, Dequantize::name,   Activate::name,    GatedActivation::name,
                         GatedResidual::name};
  const Device device = test::device();
  for (const Kernel& kernel : test::kernels_of("fused")) {
    if (!on_rows.contains(kernel.op)) continue;
    for (size_t turn = 0; const int64_t width : {7, 8, 32, 33, 64, 136, 255, 256, 264, 513, 1032}) {
      Kernel sized = kernel;
      sized.example = [&](Trial& trial) {
        for (size_t i = 0; i < turn; ++i) trial.between(0, 1);  // so that the other sizes differ too
        OfWidth fixed(trial, width);
        return kernel.example(fixed);
      };
      const at::ScalarType type = types_of(device)[++turn % 3];
      for (const at::ScalarType each : std::set{at::kFloat, type}) {
        const auto [taken, fault] = try_kernel(sized, at::device(device.get()).dtype(each), 2);
        CHECK_MESSAGE((taken == 2 && !fault), kernel.op, " of ", width, " in ", name_of(each), ": ",
                      fault.value_or(""));
      }
    }
  }
}

TEST_CASE("own kernels: rows that are wider than a block holds, and group norms, agree with their plain versions") {
  const Device device = test::device();
  const std::vector<Kernel> kernels = test::kernels_of("fused");
  const auto check = [&](std::string_view op, uint64_t trials,
                         const std::function<std::shared_ptr<const void>(Trial&)>& example) {
    Kernel kernel = *std::ranges::find(kernels, op, &Kernel::op);
    if (example) kernel.example = example;
    for (const at::ScalarType type : types_of(device)) {
      const auto [taken, fault] = try_kernel(kernel, at::device(device.get()).dtype(type), trials);
      CHECK_MESSAGE((taken > 0 && !fault), op, " in ", name_of(type), ": ", fault.value_or(""));
    }
  };
  for (const int64_t width : {3072, 6144, 6152}) {
    const Shape x{1, 9, width};
    check(ops::NormModulate::name, 1, [&](Trial& t) {
      return std::make_shared<const ops::NormModulate>(
          ops::NormModulate{t.input(x), t.input({1, width}), t.input({1, width})});
    });
    check(ops::GatedResidual::name, 1, [&](Trial& t) {
      return std::make_shared<const ops::GatedResidual>(
          ops::GatedResidual{t.input(x), t.input({1, width}), t.input(x)});
    });
  }
  check(ops::GroupNorm::name, 6, nullptr);
}

TEST_CASE("own kernels: layers with the host's copies of their LoRAs agree with the plain ones") {
  const Device device = test::device();
  for (const at::ScalarType type : types_of(device)) {
    const std::vector<Kernel> kernels = test::kernels_of("fused", {}, type, /*tensor_cores=*/true);
    const Kernel kernel = *std::ranges::find(kernels, ops::Linear::name, &Kernel::op);
    const auto [taken, fault] = try_kernel(kernel, at::device(device.get()).dtype(type), 15, {.lora_copies = true});
    CHECK_MESSAGE((taken == 30 && !fault), name_of(type), ": ", fault.value_or(""));
  }
}

TEST_CASE("own kernels: the copier fills views of any alignment, and nothing beside them") {
  const auto options = at::device(test::device().get());
  const auto* strategy = static_cast<const ReadsLoraCopies*>(test::strategy("fused").extension(ReadsLoraCopies::name));
  for (const int64_t columns : {16, 7}) {
    const Tensor all = at::ones({2, 900, 40}, options.dtype(at::kHalf));
    const Tensors from{at::randn({900, columns}, options), at::randn({3, 24}, options)};
    const auto copy =
        strategy->copier({{all[0].narrow(1, 8, columns), from[0], 0.5}, {all[1].slice(0, 5, 8).slice(1, 16), from[1]}});
    from[0].neg_();
    copy();
    CHECK(all[0].equal(at::constant_pad_nd(from[0] / 2, {8, 32 - columns}, 1).to(at::kHalf)));
    CHECK(all[1].equal(at::constant_pad_nd(from[1], {16, 0, 5, 892}, 1).to(at::kHalf)));
  }
}

TEST_CASE("own kernels: the product on tensor cores is that of the codes, over several tiles each way") {
  const Device device = test::device();
  if (const int capability = device.platform(at::kHalf, {}).capability; capability > 0 && capability < 80) return;
  const Kernel kernel = labelled("fused 8-bit", test::kernels_of("fused", {{"matmul", "int8"}}, at::kHalf, true));
  // Whole numbers up to 127 in every row are their own codes, and so make the reference exact.
  const auto whole = [&](int64_t rows, int64_t columns) {
    const Tensor values = at::randint(-127, 128, {rows, columns}).to(device.get(), at::kFloat);
    values.select(1, 3).fill_(127);
    return values;
  };
  const Tensor codes = whole(144, 272);
  const Tensor scales = at::full({144, 1}, 0x1p-10, codes.options());
  const auto matrix = std::make_shared<WeightState>(WeightState{.shape = {144, 272},
                                                                .value = codes.to(at::kChar),
                                                                .compute_type = at::kHalf,
                                                                .format = Format::int8,
                                                                .scales = scales});
  const Tensor x = whole(130, 272).to(at::kHalf).requires_grad_();
  const Tensor gradient = whole(130, 144);
  const ops::Linear op{.x = x, .weight = Weight(matrix)};
  const Tensor y = kernel.fast(&op);
  y.backward(gradient.to(at::kHalf));
  CHECK(y.equal(x.detach().to(at::kFloat).mm((codes * scales).t()).to(at::kHalf)));
  CHECK(x.grad().equal(gradient.mm(codes * scales).to(at::kHalf)));

  for (const auto& [format, name] : {std::pair(Format::int8, "int8"), {Format::rotated, "int8-rotated"}}) {
    const Kernel tried = labelled("fused 8-bit", test::kernels_of("fused", {{"matmul", name}}, at::kBFloat16, true));
    const auto [taken, fault] = try_kernel(tried, at::device(device.get()).dtype(at::kBFloat16), 2, {format, true});
    CHECK_MESSAGE((taken == 2 && !fault), name, ": ", fault.value_or(""));
  }
}

TEST_CASE("a rotation keeps an outlier from taking the other features' precision") {
  const auto options = at::device(test::device().get());
  const Tensor weight = at::randn({64, 512});
  const Tensor x = at::randn({40, 512}, options);
  x.select(1, 9).mul_(60);
  const auto error_in = [&](Format format, const char* name) {
    const Stored stored = empty_quantized({64, 512}, format, at::kCPU);
    quantize(weight, format, stored);
    const auto matrix = std::make_shared<WeightState>(WeightState{.shape = {64, 512},
                                                                  .value = stored.values.to(x.device()),
                                                                  .format = format,
                                                                  .scales = stored.scales.to(x.device())});
    const ops::Linear op{.x = x, .weight = Weight(matrix)};
    return test::relative_error(labelled("8-bit", test::kernels_of("fused", {{"matmul", name}})).fast(&op),
                                x.mm(weight.t().to(x.device())));
  };
  CHECK(error_in(Format::rotated, "int8-rotated") < error_in(Format::int8, "int8") / 2);
}

TEST_CASE("own kernels: the trials run 8-bit products in both formats, and catch wrong ones") {
  const Device device = test::device();
  for (const auto& [format, name] : {std::pair(Format::int8, "int8"), {Format::fp8, "fp8"}}) {
    if (format == Format::fp8 && !has_fp8(device)) continue;
    const Kernel kernel = labelled("8-bit", test::kernels_of("fused", {{"matmul", name}}));
    for (const at::ScalarType type : types_of(device)) {
      const auto [taken, fault] = try_kernel(kernel, at::device(device.get()).dtype(type), 4, {format});
      CHECK_MESSAGE((taken == 3 && !fault), name, " in ", name_of(type), ": ", fault.value_or(""));
      // The fourth has so few tokens that the usual kernel multiplies the codes as they are.
      const std::vector<Kernel> all = test::kernels_of("fused");
      const Kernel& usual = *std::ranges::find(all, ops::Linear::name, &Kernel::op);
      CHECK_FALSE(try_kernel(usual, at::device(device.get()).dtype(type), 4, {format}).fault);
    }
    Kernel wrong_backward = kernel;
    wrong_backward.fast = [&](const void* op) {
      const Tensor y = kernel.fast(op);
      return y.defined() ? 1.1 * y - 0.1 * y.detach() : y;
    };
    CHECK(try_kernel(wrong_backward, at::device(device.get()).dtype(at::kFloat), 1, {format})
              .fault.value_or("")
              .starts_with("a gradient"));
  }
}

TEST_CASE("no activation makes a subnormal number, which is slow on Intel's processors") {
  if (!test::device().get().is_cpu()) return;
  const ActiveKernels active(test::kernels_of("fused"));
  // So few that this thread, whose flags are read, computes them all.
  const Tensor x = at::cat({at::linspace(-1, 1, 512), at::linspace(-200, 200, 512)}).view({1, 4, 256}).requires_grad_();
  const Tensor ones = at::ones_like(x);
  const auto underflows = [&](const auto& op) {
    std::feclearexcept(FE_UNDERFLOW);
    torch::autograd::grad({ops::run(op)}, {x}, {ones});
    return std::fetestexcept(FE_UNDERFLOW) != 0;
  };
  using enum ops::Activation;
  for (const ops::Activation activation : {gelu, gelu_tanh, quick_gelu, silu})
    CHECK_MESSAGE(!underflows(ops::Activate{x, activation}), static_cast<int>(activation));
  CHECK_FALSE(underflows(ops::SigmoidGate{.gate = x, .x = ones}));
}

TEST_CASE("a gate that is infinite opens or shuts, and one that is not a number shows in the result") {
  const ActiveKernels active(test::kernels_of("fused"));
  const Tensor gate = at::tensor({INFINITY, -INFINITY, NAN, 0.0F}).repeat({1, 2, 16}).to(test::device().get());
  CHECK(at::allclose(ops::run(ops::SigmoidGate{.gate = gate, .x = at::ones_like(gate)}), gate.sigmoid(), 0, 1e-7,
                     /*equal_nan=*/true));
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

TEST_CASE("own kernels: a product in 8 bits is that of the rounded weight and the rounded tokens, both ways") {
  const Device device = test::device();
  for (const auto& [format, name, top] : {std::tuple(Format::int8, "int8", 127), {Format::fp8, "fp8", 448}}) {
    if (format == Format::fp8 && !has_fp8(device)) continue;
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

TEST_SUITE_END();
