// Mishchenko and Defazio, "Prodigy" (2023): Adam, times a distance d that it estimates from how far the weights have
// come. The rate is a multiplier of d. All groups share one d, whatever their rates.

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

/// What one step's two passes over the parameters have in common.
struct Settings {
  Settings(const Update& update, const Options& options)
      : betas(options.get<std::vector<double>>("betas")),
        beta3(options.find<double>("beta3") != nullptr ? options.get<double>("beta3") : std::sqrt(betas[1])),
        first_d(options.get<double>("d0")),
        d(update.numbers.try_emplace("d", first_d).first->second),
        decay(options.get<double>("weight_decay")),
        decoupled(options.get<bool>("decouple")) {
    const auto filled = [&](double kept) { return 1 - std::pow(kept, update.numbers["steps"] + 1); };
    if (options.get<bool>("use_bias_correction")) correction = std::sqrt(filled(betas[1])) / filled(betas[0]);
  }

  double step_size(const Parameter& parameter) const { return d * parameter.rate * correction; }

  std::vector<double> betas;
  double beta3, first_d, d, decay;
  bool decoupled;
  double correction = 1;
};

/// Moves the parameter's averages on. Returns its terms of the estimate's numerator and denominator.
Tensor observe(const Parameter& parameter, const Settings& s, bool safeguard) {
  const TensorMap& state = parameter.state;
  const Tensor gradient = parameter.gradient.to(at::kFloat);
  if (!s.decoupled) gradient.add_(parameter.value, s.decay);
  state.at("mean").mul_(s.betas[0]).add_(gradient, s.d * (1 - s.betas[0]));
  state.at("square").mul_(s.betas[1]).addcmul_(gradient, gradient, s.d * s.d * (1 - s.betas[1]));
  state.at("sum").mul_(s.beta3).add_(gradient, s.d / s.first_d * (safeguard ? s.d : s.step_size(parameter)));
  const Tensor along = (state.at("start") - parameter.value).mul_(gradient).sum().to(at::kDouble);
  return at::stack({along * (s.d / s.first_d * s.step_size(parameter)), state.at("sum").abs().sum().to(at::kDouble)});
}

class Prodigy final : public Optimizer {
 public:
  std::string summary() const override { return "Adam that finds its own step size; leave its rate at 1"; }

  OptimizerTraits traits(const Options& /*options*/) const override {
    OptimizerTraits traits = with_rates(1, 0.05, 10);
    traits.steps_separately = false;
    return traits;
  }

  std::vector<Option> options() const override {
    Option beta3 =
        number("beta3", 0, "How slowly the estimate forgets; the root of the second beta if unset", 0, highest_beta);
    Option growth = number("growth_rate", 0, "The most that d may grow by in a step; no limit if unset", 1);
    beta3.fallback = growth.fallback = {};
    return {betas(0.9, 0.999),
            beta3,
            epsilon(),
            weight_decay(0),
            flag("decouple", true, "With false, the decay is added to the gradient"),
            flag("use_bias_correction", false, "Adam's correction of its first steps"),
            flag("safeguard_warmup", false, "Keeps a warm-up from inflating the estimate"),
            number("d0", 1e-6, "The first estimate", 1e-12),
            number("d_coef", 1, "Multiplies the estimate: the setting to tune", 1e-6),
            growth};
  }

  TensorMap initial_state(const Tensor& value, const Options& /*options*/) const override {
    TensorMap state{{"start", value.to(at::kFloat, false, /*copy=*/true)}};
    for (const char* name : {"mean", "square", "sum"}) state[name] = fp32_zeros(value, value.sizes());
    return state;
  }

  void step(const Update& update, const Options& options) const override {
    const Settings s(update, options);
    const Tensor& first = update.parameters.at(0).value;
    Tensor whole = at::zeros({2}, first.options().dtype(at::kDouble));
    Tensor sharded = at::zeros_like(whole);
    for (const Parameter& parameter : update.parameters) {
      if (parameter.rate > 0)
        (parameter.is_shard ? sharded : whole) += observe(parameter, s, options.get<bool>("safeguard_warmup"));
    }
    if (first.is_meta()) return;
    update.sum_over_ranks(sharded);
    const Tensor terms = (whole + sharded).cpu();
    if (terms[1].item<double>() == 0) return;

    ++update.numbers["steps"];
    const double numerator = update.numbers["numerator"] =
        s.beta3 * update.numbers["numerator"] + terms[0].item<double>();
    const double estimate = options.get<double>("d_coef") * numerator / terms[1].item<double>();
    const double highest = update.numbers["highest_d"] = std::max({update.numbers["highest_d"], s.first_d, estimate});
    const auto* growth = options.find<double>("growth_rate");
    const double d = update.numbers["d"] =
        growth == nullptr || s.d == s.first_d ? highest : std::min(highest, s.d * *growth);

    for (const Parameter& parameter : update.parameters) {
      change_in_fp32(parameter, [&](const Tensor& value) {
        const Tensor root = parameter.state.at("square").sqrt().add_(d * options.get<double>("eps"));
        if (s.decoupled) value.add_(value, -s.decay * s.step_size(parameter));
        value.addcdiv_(parameter.state.at("mean"), root, -s.step_size(parameter));
      });
    }
  }
};

}  // namespace

std::unique_ptr<Optimizer> prodigy() { return std::make_unique<Prodigy>(); }

}  // namespace optimizers
