// Shazeer and Stern, "Adafactor" (2018), with the options of transformers.

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

/// Parameters of one shape and rate, which are stepped as one tensor with a first axis more, so that a LoRA's thousand
/// small matrices do not each take their own launches. A shard, and a large tensor, is alone and is not copied.
class Stack {
 public:
  explicit Stack(const Parameter& first) : members_{first} {}

  const Parameter& first() const { return members_[0]; }

  bool takes(const Parameter& other) {
    constexpr int64_t most_values = 1 << 22;
    const bool fits = !first().is_shard && !other.is_shard && other.value.sizes() == first().value.sizes() &&
                      other.value.scalar_type() == first().value.scalar_type() && other.rate == first().rate &&
                      (std::ssize(members_) + 1) * other.value.numel() <= most_values;
    if (fits) members_.push_back(other);
    return fits;
  }

  /// In fp32.
  Tensor stacked(Tensor Parameter::* which) const { return joined(all(which)).to(at::kFloat); }

  /// Calls `change` on that state, and returns the result.
  Tensor changed(const char* name, const std::function<void(const Tensor&)>& change) const {
    const Tensors states = all([&](const Parameter& one) { return one.state.at(name); });
    Tensor whole = joined(states);
    change(whole);
    if (states.size() > 1) at::_foreach_copy_(states, whole.unbind());
    return whole;
  }

  /// A bf16 parameter is rounded without bias.
  void set_values(const Tensor& values) const {
    if (values.is_alias_of(first().value)) return;
    std::vector<Parameter> assigned = members_;
    for (int64_t i = 0; Parameter & one : assigned) one.gradient = values[i++];
    run_pass(Plain<Assign>(), assigned);
  }

 private:
  template <class Which>
  Tensors all(const Which& which) const {
    Tensors tensors;
    for (const Parameter& one : members_) tensors.push_back(std::invoke(which, one));
    return tensors;
  }

  static Tensor joined(const Tensors& tensors) {
    return tensors.size() == 1 ? tensors[0].unsqueeze(0) : at::stack(tensors);
  }

  std::vector<Parameter> members_;
};

/// Of each whole parameter, from a tensor that has the shape of this rank's part of them.
Tensor root_mean_square(const Tensor& x, const Parameter& parameter, const Update& update) {
  Shape shape(x.dim(), 1);
  shape[0] = x.size(0);
  const Tensor squares = at::linalg_vector_norm(x.flatten(1), 2, 1).square_();
  if (parameter.is_shard) update.sum_over_ranks(squares);
  return squares.div_(parameter.rows * c10::multiply_integers(x.sizes().slice(2))).sqrt_().view(shape);
}

/// Moves the averages of the squared gradients on, and divides the gradients by their root.
void normalise(const Tensor& gradients, const Stack& stack, const Update& update, const Options& options) {
  const Parameter& parameter = stack.first();
  const double share = std::pow(static_cast<double>(update.number), options.get<double>("decay_rate"));
  Tensor squares = gradients.square().add_(options.get<std::vector<double>>("eps")[0]);
  const auto averaged = [&](const char* name, const Tensor& now) {
    return stack.changed(name, [&](const Tensor& state) { state.mul_(1 - share).add_(now, share); });
  };
  if (parameter.value.dim() < 2) {
    gradients.mul_(averaged("square", squares).rsqrt());
    return;
  }
  // Only a matrix is sharded along an axis that is averaged over.
  const auto mean_over_rows = [&](const Tensor& x, int64_t axis) {
    if (parameter.value.dim() > 2) return x.mean(axis, true);
    const Tensor sum = x.sum(axis, true);
    if (parameter.is_shard) update.sum_over_ranks(sum);
    return sum / parameter.rows;
  };
  const Tensor by_row = averaged("rows", squares.mean(-1, true));
  const Tensor by_column = averaged("columns", mean_over_rows(std::exchange(squares, {}), -2));
  gradients.mul_((by_row / mean_over_rows(by_row, -2)).rsqrt_()).mul_(by_column.rsqrt());
}

class Adafactor final : public Optimizer {
 public:
  std::string summary() const override { return "Keeps only a row and a column of state for each matrix"; }

  OptimizerTraits traits(const Options& options) const override {
    OptimizerTraits traits =
        options.get<bool>("scale_parameter") ? with_rates(1e-2, 1e-5, 1) : with_rates(1e-4, 1e-7, 2e-2);
    traits.follows_rate = !options.get<bool>("relative_step");
    return traits;
  }

  std::vector<Option> options() const override {
    return {
        {.name = "eps",
         .type = OptionType::numbers,
         .fallback = std::vector{1e-30, 1e-3},
         .help = "Added to the squared gradient; and the least size that scale_parameter assumes",
         .min = 1e-36},
        number("clip_threshold", 1, "The largest root mean square of a tensor's step, before the rate", 1e-6),
        number("decay_rate", -0.8, "A gradient's share of the average is the step's number to this power", -1, 0),
        number("beta1", 0, "Momentum, which takes four bytes a value; 0 for none", 0, highest_beta),
        weight_decay(0),
        flag("scale_parameter", false, "Whether the rate is multiplied by each tensor's root mean square"),
        flag("relative_step", false, "Whether the rate is 1 / sqrt(step), at most 0.01, in place of the schedule's"),
        flag("warmup_init", false, "With relative_step, whether that limit climbs by 1e-6 a step")};
  }

  TensorMap initial_state(const Tensor& value, const Options& options) const override {
    if (options.get<bool>("warmup_init") && !options.get<bool>("relative_step")) {
      fail("optimizer.warmup_init needs optimizer.relative_step. Set both, or use scheduler.warmup_steps.");
    }
    const auto without = [&](int64_t from_end) {
      Shape shape = value.sizes().vec();
      shape[value.dim() - from_end] = 1;
      return fp32_zeros(value, shape);
    };
    TensorMap state = value.dim() < 2 ? TensorMap{{"square", fp32_zeros(value, value.sizes())}}
                                      : TensorMap{{"rows", without(1)}, {"columns", without(2)}};
    if (options.get<double>("beta1") > 0) state["momentum"] = fp32_zeros(value, value.sizes());
    return state;
  }

  void step(const Update& update, const Options& options) const override {
    const auto number = static_cast<double>(update.number);
    const double relative = std::min(options.get<bool>("warmup_init") ? 1e-6 * number : 1e-2, 1 / std::sqrt(number));
    std::vector<Stack> stacks;
    for (const Parameter& parameter : update.parameters) {
      if (std::ranges::none_of(stacks, [&](Stack& stack) { return stack.takes(parameter); }))
        stacks.emplace_back(parameter);
    }
    for (const Stack& stack : stacks) {
      const Parameter& first = stack.first();
      const Tensor change = stack.stacked(&Parameter::gradient);
      normalise(change, stack, update, options);
      const Tensor values = stack.stacked(&Parameter::value);
      Tensor rate = at::full({}, options.get<bool>("relative_step") ? relative : first.rate, values.options());
      if (options.get<bool>("scale_parameter"))
        rate = rate * root_mean_square(values, first, update).clamp_min(options.get<std::vector<double>>("eps")[1]);
      change.mul_(rate /
                  (root_mean_square(change, first, update) / options.get<double>("clip_threshold")).clamp_min(1));
      if (const auto beta = options.get<double>("beta1"); beta > 0)
        change.copy_(stack.changed("momentum", [&](const Tensor& state) { state.lerp_(change, 1 - beta); }));
      stack.set_values(values.sub_(change.addcmul_(values, rate, options.get<double>("weight_decay"))));
    }
  }
};

}  // namespace

std::unique_ptr<Optimizer> adafactor() { return std::make_unique<Adafactor>(); }

}  // namespace optimizers
