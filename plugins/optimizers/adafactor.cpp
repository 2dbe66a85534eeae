// Shazeer and Stern, "Adafactor" (2018), with the options of transformers.

#include "optimizers.h"
#include "stack.h"

namespace optimizers {

using namespace gesso;

namespace {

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
        clip_threshold(),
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
    TensorMap state = squares_.initial_state(value);
    if (options.get<double>("beta1") > 0) state["momentum"] = fp32_zeros(value, value.sizes());
    return state;
  }

  void step(const Update& update, const Options& options) const override {
    const auto number = static_cast<double>(update.number);
    const double relative = std::min(options.get<bool>("warmup_init") ? 1e-6 * number : 1e-2, 1 / std::sqrt(number));
    const double share = std::pow(number, options.get<double>("decay_rate"));
    const auto& eps = options.get<std::vector<double>>("eps");
    for (const Stack& stack : stacks_of(update.parameters)) {
      const Parameter& first = stack.first();
      const Tensor change = stack.gradients();
      for (const Tensor& factor : squares_.inverse_roots(change.square().add_(eps[0]), share, stack, update))
        change.mul_(factor);
      const Tensor values = stack.values();
      Tensor rate = at::full({}, options.get<bool>("relative_step") ? relative : first.rate, values.options());
      if (options.get<bool>("scale_parameter")) rate = rate * root_mean_square(values, first, update).clamp_min(eps[1]);
      change.mul_(rate /
                  (root_mean_square(change, first, update) / options.get<double>("clip_threshold")).clamp_min(1));
      if (const auto beta = options.get<double>("beta1"); beta > 0)
        change.copy_(stack.changed("momentum", [&](const Tensor& state) { state.lerp_(change, 1 - beta); }));
      stack.set_values(values.sub_(change.addcmul_(values, rate, options.get<double>("weight_decay"))));
    }
  }

 private:
  FactoredAverage squares_;
};

}  // namespace

std::unique_ptr<Optimizer> adafactor() { return std::make_unique<Adafactor>(); }

}  // namespace optimizers
