// Compares a fast kernel with its op's plain version.

#include <ATen/CPUGeneratorImpl.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <gesso/runtime/ample_memory.h>
#include <gesso/runtime/fast_path_log.h>
#include <gesso/runtime/lora_layout.h>
#include <gesso/runtime/on_host.h>
#include <gesso/runtime/op_table.h>
#include <torch/csrc/autograd/autograd.h>

#include <random>

namespace gesso {
namespace {

constexpr uint64_t trials_before_use = 8;

/// The same seed gives the same values. They are rounded to `precision` and then held in `compute`'s type, so that
/// an fp32 reference can start from exactly the values that a half-precision kernel sees.
class SeededTrial final : public Trial {
 public:
  SeededTrial(uint64_t seed, at::ScalarType precision, at::TensorOptions compute)
      : seed_(seed),
        choices_(seed),
        values_(at::detail::createCPUGenerator(seed)),
        precision_(precision),
        compute_(compute) {}

  int64_t between(int64_t low, int64_t high) override {
    return low + static_cast<int64_t>(choices_() % static_cast<uint64_t>(high - low + 1));
  }

  Tensor input(const Shape& shape) override {
    Tensor x = laid_out(constant(shape).to(compute_));
    return leaves_.empty() || between(0, 3) != 0 ? leaf(x) : x;
  }

  Tensor parameter(const Shape& shape) override { return leaf(constant(shape)); }

  Tensor constant(const Shape& shape) override {
    return at::randn(shape, values_).to(precision_).to(compute_.device(), at::kFloat);
  }

  Weight weight(const Shape& shape) override {
    auto state = std::make_shared<WeightState>();
    state->shape = shape;
    state->compute_type = compute_.dtype().toScalarType();
    state->value = between(0, 1) == 0 ? parameter(shape) : constant(shape).to(compute_);
    if (state->value.requires_grad()) state->leaf = state->value;
    return Weight(std::move(state));
  }

  /// A frozen layer as a run has it: of aligned sizes, on a number of tokens that suits nothing, with LoRAs. The seed
  /// steps through the ways in which their copies can be laid out.
  std::shared_ptr<const void> frozen_linear(FrozenLayers layers) {
    const Format format = layers.format;
    const int64_t narrow = format == Format::rotated ? 256 : 16 * between(1, 5);
    const int64_t wide = format == Format::rotated ? 512 : 16 * between(6, 20);
    const Shape shape = seed_ % 2 == 0 ? Shape{narrow, wide} : Shape{wide, narrow};
    const auto matrix = frozen(shape, format);
    const auto bias = frozen({shape[0]}, Format::plain);
    const int64_t tokens = seed_ % 4 == 3 ? between(1, 8) : (between(0, 1) == 0 ? 77 : between(17, 90));
    ops::Linear op{.x = with_spare_columns(input({between(1, 2), tokens, shape[1]})),
                   .weight = Weight(matrix),
                   .bias = Weight(bias)};
    for (int64_t i = 0, count = between(1, 2); i < count; ++i) {
      const int64_t rank = between(2, 20);
      op.loras.push_back({.down = parameter({rank, shape[1]}),
                          .up = parameter({shape[0] / count, rank}),
                          .scale = 0.125,
                          .first_row = i * shape[0] / count});
      for (const Tensor& own : {op.loras[i].down, op.loras[i].up}) own.mutable_grad() = at::ones_like(own);
    }
    if (layers.lora_copies) {
      for (const auto& [to, from, factor] : lay_out_loras(*matrix, bias.get(), op.loras, seed_ % 3 != 2))
        to.copy_(from * factor);
    }
    return std::make_shared<const ops::Linear>(op);
  }

  /// The output, then the gradient of each leaf that it depends on, with what a kernel has added in place.
  Tensors results(const Tensor& output) {
    if (!output.requires_grad()) return {output};
    const Tensor seed = with_spare_columns(laid_out(constant(output.sizes().vec()).to(compute_)));
    Tensors all = torch::autograd::grad({output}, leaves_, {seed.detach()}, false, false, /*allow_unused=*/true);
    for (size_t i = 0; i < all.size(); ++i) {
      if (!all[i].defined()) all[i] = at::zeros_like(leaves_[i]);
      if (leaves_[i].grad().defined()) all[i] = all[i] + leaves_[i].grad();
    }
    all.insert(all.begin(), output.detach());
    return all;
  }

 private:
  std::shared_ptr<WeightState> frozen(const Shape& shape, Format format) {
    auto state = std::make_shared<WeightState>(WeightState{
        .shape = shape, .value = constant(shape).to(compute_), .compute_type = compute_.dtype().toScalarType()});
    if (format == Format::plain) return state;
    const Stored stored = empty_quantized(shape, state->format = format, at::kCPU);
    quantize(at::randn(shape, values_) * at::rand({shape[0], 1}, values_), format, stored);
    state->value = stored.values.to(compute_.device());
    state->scales = stored.scales.to(compute_.device());
    return state;
  }

  /// As it is, unless memory is ample.
  static Tensor with_spare_columns(const Tensor& x) {
    return AmpleMemory::current() != nullptr ? empty_with_spare_columns(x).copy_(x) : x;
  }

  Tensor leaf(const Tensor& x) { return leaves_.emplace_back(x.detach().requires_grad_()); }

  /// The same values: contiguous, or as a slice of a wider tensor, or with the last two dimensions transposed.
  Tensor laid_out(const Tensor& x) {
    const int64_t layout = between(0, 3);
    if (layout == 0) return at::cat({x, x}, -1).narrow(-1, x.size(-1), x.size(-1));
    return layout == 1 && x.dim() > 1 ? x.mT().contiguous().mT() : x;
  }

  uint64_t seed_;
  std::mt19937_64 choices_;
  at::Generator values_;
  at::ScalarType precision_;
  at::TensorOptions compute_;
  Tensors leaves_;
};

/// A few roundings of the type, or of the 8 bits that a product may round both its sides to, as a relative L2 error.
double tolerance(at::ScalarType type, Format format) {
  if (format != Format::plain) return format == Format::fp8 ? 6e-2 : 3e-2;
  if (type == at::kBFloat16) return 2e-2;
  return type == at::kHalf ? 3e-3 : 2e-5;
}

std::optional<std::string> compare(const Kernel& kernel, at::TensorOptions compute, uint64_t seed,
                                   std::optional<FrozenLayers> frozen, int64_t& taken) {
  const at::AutoGradMode recording(true);
  const at::ScalarType type = compute.dtype().toScalarType();
  const auto example = [&](SeededTrial& of) { return frozen ? of.frozen_linear(*frozen) : kernel.example(of); };
  SeededTrial trial(seed, type, compute);
  const Tensor output = kernel.fast(example(trial).get());
  if (!output.defined()) return std::nullopt;
  ++taken;
  if (output.scalar_type() != type) return concat("it returns ", output.scalar_type(), " for ", type);

  SeededTrial reference(seed, type, compute.dtype(at::kFloat));
  const Tensors expected = reference.results(kernel.plain(example(reference).get()));
  if (output.sizes() != expected[0].sizes()) return concat("it returns ", output.sizes(), " for ", expected[0].sizes());
  const Tensors actual = trial.results(output);
  if (actual.size() != expected.size()) return "it records no gradient";
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto difference = (actual[i].to(at::kFloat) - expected[i]).norm().item<double>();
    const auto size = expected[i].norm().item<double>();
    if (!(difference <= tolerance(type, frozen ? frozen->format : Format::plain) * size)) {
      return concat(i == 0 ? "its output" : "a gradient", " is off by ", difference / size, " (relative)");
    }
  }
  return std::nullopt;
}

/// For an op that calls attention. The libraries' back ends have probes of their own, and the config may rule some out.
std::vector<Kernel> exact_attention() {
  return {make_kernel<ops::Attention>("exact", [](const ops::Attention& op) {
    const auto heads = [](const Tensor& x) { return x.transpose(1, 2).to(at::kFloat); };
    const Tensor weights = (heads(op.q).matmul(heads(op.k).mT()) / std::sqrt(op.q.size(3))).softmax(-1);
    return weights.matmul(heads(op.v)).transpose(1, 2).flatten(2).to(op.q.scalar_type());
  })};
}

}  // namespace

TrialResult try_kernel(const Kernel& kernel, at::TensorOptions compute, uint64_t examples, FrozenLayers frozen) {
  const fast_path::Unnoted no_part_of_a_run;
  const OnHost outside_the_budget;
  std::vector<std::optional<FrozenLayers>> kinds{std::nullopt};
  if (kernel.op == ops::Linear::name && frozen.lora_copies) kinds.emplace_back(FrozenLayers{.lora_copies = true});
  if (kernel.op == ops::Linear::name && is_eight_bit(frozen.format)) kinds.emplace_back(frozen);
  std::optional<ActiveKernels> inner;
  if (kernel.op == ops::JointAttention::name) inner.emplace(exact_attention());
  TrialResult result;
  try {
    for (const std::optional<FrozenLayers> kind : kinds) {
      for (uint64_t seed = 0; seed < examples && !result.fault; ++seed) {
        std::optional<AmpleMemory> ample;
        if (frozen.lora_copies && seed % 5 < 3) ample.emplace(/*spare_columns=*/64);
        result.fault = compare(kernel, compute, seed, kind, result.taken);
      }
    }
  } catch (const std::exception& error) {
    if (is_out_of_memory(error) || ends_the_device(error)) throw;
    result.fault = "it failed with \"" + first_line(error) + "\"";
  }
  return result;
}

std::vector<Kernel> trusted_kernels(std::vector<Kernel> kernels, at::TensorOptions compute, FrozenLayers frozen) {
  std::erase_if(kernels, [&](const Kernel& kernel) {
    if (kernel.probes_itself) return false;
    const auto [taken, fault] = try_kernel(kernel, compute, trials_before_use, frozen);
    if (fault) {
      fast_path::failed(name_of(kernel), concat("Not using the ", name_of(kernel), " on ", compute.device(), ": ",
                                                *fault, ". The next version runs in its place."));
    } else if (taken == 0) {
      log::warn(concat("The ", name_of(kernel), " never ran in its trials, so nothing has checked its results."));
    }
    return fault.has_value();
  });
  return kernels;
}

}  // namespace gesso
