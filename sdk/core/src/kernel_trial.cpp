// Compares a fast kernel with its op's plain version.

#include <ATen/CPUGeneratorImpl.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <gesso/runtime/fast_path_log.h>
#include <gesso/runtime/network.h>
#include <gesso/runtime/on_host.h>
#include <gesso/runtime/op_table.h>
#include <torch/csrc/autograd/autograd.h>

#include <random>

namespace gesso {
namespace {

constexpr uint64_t trials_before_use = 6;

/// The same seed gives the same values. They are rounded to `precision` and then held in `compute`'s type, so that
/// an fp32 reference can start from exactly the values that a half-precision kernel sees.
class SeededTrial final : public Trial {
 public:
  SeededTrial(uint64_t seed, at::ScalarType precision, at::TensorOptions compute)
      : choices_(seed), values_(at::detail::createCPUGenerator(seed)), precision_(precision), compute_(compute) {}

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

  /// A frozen layer whose sizes suit 8-bit products, on a number of tokens that suits nothing.
  std::shared_ptr<const void> linear_in(Format format) {
    const Shape shape{16 * between(1, 5), 16 * between(2, 40)};
    const Stored stored = empty_quantized(shape, format, at::kCPU);
    quantize(at::randn(shape, values_) * at::rand({shape[0], 1}, values_), format, stored);
    const Weight matrix(std::make_shared<WeightState>(WeightState{.shape = shape,
                                                                  .value = stored.values.to(compute_.device()),
                                                                  .compute_type = compute_.dtype().toScalarType(),
                                                                  .format = format,
                                                                  .scales = stored.scales.to(compute_.device())}));
    const Tensor x = input({between(1, 2), between(0, 1) == 0 ? 77 : between(17, 90), shape[1]});
    return std::make_shared<const ops::Linear>(ops::Linear{.x = x, .weight = matrix, .bias = weight({shape[0]})});
  }

  /// The output, then the gradient of each leaf.
  Tensors results(const Tensor& output) {
    const Tensor seed = laid_out(constant(output.sizes().vec()).to(compute_));
    Tensors all = torch::autograd::grad({output}, leaves_, {seed});
    all.insert(all.begin(), output.detach());
    return all;
  }

 private:
  Tensor leaf(const Tensor& x) { return leaves_.emplace_back(x.detach().requires_grad_()); }

  /// The same values: contiguous, or as a slice of a wider tensor, or with the last two dimensions transposed.
  Tensor laid_out(const Tensor& x) {
    const int64_t layout = between(0, 3);
    if (layout == 0) return at::cat({x, x}, -1).narrow(-1, x.size(-1), x.size(-1));
    return layout == 1 && x.dim() > 1 ? x.mT().contiguous().mT() : x;
  }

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

std::optional<std::string> compare(const Kernel& kernel, at::TensorOptions compute, uint64_t seed, Format format,
                                   int64_t& taken) {
  const at::AutoGradMode recording(true);
  const at::ScalarType type = compute.dtype().toScalarType();
  const auto example = [&](SeededTrial& of) {
    return format == Format::plain ? kernel.example(of) : of.linear_in(format);
  };
  SeededTrial trial(seed, type, compute);
  const Tensor output = kernel.fast(example(trial).get());
  if (!output.defined()) return std::nullopt;
  ++taken;
  if (output.scalar_type() != type) return concat("it returns ", output.scalar_type(), " for ", type);

  SeededTrial reference(seed, type, compute.dtype(at::kFloat));
  const Tensors expected = reference.results(kernel.plain(example(reference).get()));
  if (output.sizes() != expected[0].sizes()) return concat("it returns ", output.sizes(), " for ", expected[0].sizes());
  const Tensors actual = trial.results(output);
  for (size_t i = 0; i < expected.size(); ++i) {
    const auto difference = (actual[i].to(at::kFloat) - expected[i]).norm().item<double>();
    const auto size = expected[i].norm().item<double>();
    if (!(difference <= tolerance(type, format) * size)) {
      return concat(i == 0 ? "its output" : "a gradient", " is off by ", difference / size, " (relative)");
    }
  }
  return std::nullopt;
}

}  // namespace

TrialResult try_kernel(const Kernel& kernel, at::TensorOptions compute, uint64_t examples, Format frozen) {
  const fast_path::Unnoted no_part_of_a_run;
  const OnHost outside_the_budget;
  const bool in_8_bits = kernel.op == ops::Linear::name && (frozen == Format::int8 || frozen == Format::fp8);
  TrialResult result;
  try {
    for (uint64_t seed = 0; seed < examples * (in_8_bits ? 2 : 1) && !result.fault; ++seed)
      result.fault = compare(kernel, compute, seed, seed < examples ? Format::plain : frozen, result.taken);
  } catch (const std::exception& error) {
    if (is_out_of_memory(error) || ends_the_device(error)) throw;
    result.fault = "it failed with \"" + first_line(error) + "\"";
  }
  return result;
}

std::vector<Kernel> trusted_kernels(std::vector<Kernel> kernels, at::TensorOptions compute, Format frozen) {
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
