// Mishchenko and Defazio, "Prodigy" (2023): Adam, times a distance d that it estimates from how far the weights have
// come. The rate is a multiplier of d. All groups share one d, whatever their rates.

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

/// Moves the averages on, of the parameters that are shards or of those that are not. Returns their terms of the
/// estimate's numerator and denominator, which are 0 if the step is not to be made.
Tensor observe(const ProdigyAverages& kernel, const Update& update, bool shards, const Clipping& clipping) {
  std::vector<Parameter> chosen;
  int64_t blocks = 0;
  for (const Parameter& parameter : update.parameters) {
    if (parameter.rate > 0 && parameter.is_shard == shards) blocks += blocks_of(chosen.emplace_back(parameter).value);
  }
  const Tensor terms = at::zeros({blocks, 2}, update.parameters.at(0).value.options().dtype(at::kDouble));
  for (int64_t first = 0; Parameter & one : chosen)
    one.state["terms"] = terms.narrow(0, std::exchange(first, first + blocks_of(one.value)), blocks_of(one.value));
  run_pass(kernel, chosen, clipping);
  return terms.sum(0);
}

class Prodigy final : public OptimizerOfPasses {
 public:
  std::string summary() const override { return "Adam that finds its own step size; leave its rate at 1"; }

  OptimizerTraits traits(const Options& /*options*/) const override {
    OptimizerTraits traits = with_rates(1, 0.05, 10);
    traits.steps_separately = false;
    return traits;
  }

  std::vector<Option> options() const override {
    Option growth = number("growth_rate", 0, "The most that d may grow by in a step; no limit if unset", 1);
    growth.fallback = {};
    return {betas(0.9, 0.999),
            beta3(),
            epsilon(),
            weight_decay(0),
            flag("decouple", true, "With false, the decay is added to the gradient"),
            flag("use_bias_correction", false, "Adam's correction of its first steps"),
            flag("safeguard_warmup", false, "Keeps a warm-up from inflating the estimate"),
            first_estimate(),
            estimate_factor(),
            growth};
  }

  TensorMap initial_state(const Tensor& value, const Options& /*options*/) const override {
    TensorMap state{{"start", value.to(at::kFloat, false, /*copy=*/true)}};
    for (const char* name : {"mean", "square", "sum"}) state[name] = fp32_zeros(value, value.sizes());
    return state;
  }

  void step_ahead(const Update& update, const Clipping& clipping, const Options& options) const override {
    std::map<std::string, double> numbers = update.numbers;
    const auto& beta = options.get<std::vector<double>>("betas");
    const double beta3 = third_beta(options);
    const auto* most_growth = options.find<double>("growth_rate");
    const auto first_d = options.get<double>("d0");
    const double d = numbers.try_emplace("d", first_d).first->second;
    const auto filled = [&](double kept) { return 1 - std::pow(kept, numbers["steps"] + 1); };
    const double step_size =
        options.get<bool>("use_bias_correction") ? d * std::sqrt(filled(beta[1])) / filled(beta[0]) : d;
    const float decay = narrow(options.get<double>("weight_decay"));
    const bool decoupled = options.get<bool>("decouple");

    const ProdigyAverages averages{.beta1 = narrow(beta[0]),
                                   .beta2 = narrow(beta[1]),
                                   .beta3 = narrow(beta3),
                                   .mean_share = narrow(d * (1 - beta[0])),
                                   .square_share = narrow(d * d * (1 - beta[1])),
                                   .gradient_decay = decoupled ? 0 : decay,
                                   .growth = narrow(d / first_d),
                                   .d = narrow(d),
                                   .step_size = narrow(step_size),
                                   .safeguard = options.get<bool>("safeguard_warmup")};
    const Tensor terms = observe(averages, update, /*shards=*/false, clipping);
    if (std::ranges::any_of(update.parameters, &Parameter::is_shard)) {
      const Tensor sharded = observe(averages, update, /*shards=*/true, clipping);
      if (!terms.is_meta()) update.sum_over_ranks(sharded);
      terms.add_(sharded);
    }
    if (terms.is_meta()) return;

    const Estimate estimate{.d = d,
                            .first_d = first_d,
                            .highest_d = std::max(numbers["highest_d"], first_d),
                            .kept_numerator = beta3 * numbers["numerator"],
                            .coefficient = options.get<double>("d_coef"),
                            .most_growth = most_growth != nullptr ? *most_growth : INFINITY};
    std::vector<Parameter> moving = update.parameters;
    for (Parameter& one : moving) one.state["terms"] = terms;
    run_pass(ProdigyStep{estimate, narrow(step_size), narrow(options.get<double>("eps")), decoupled ? decay : 0},
             moving, clipping);

    const Tensor on_host = terms.cpu();
    const auto numerator = on_host[0].item<double>();
    const auto denominator = on_host[1].item<double>();
    update.numbers["d"] = d;
    if (denominator == 0) return;
    update.numbers = {{"steps", numbers["steps"] + 1},
                      {"numerator", estimate.kept_numerator + numerator},
                      {"highest_d", estimate.highest(numerator, denominator)},
                      {"d", estimate.next(numerator, denominator)}};
  }
};

}  // namespace

std::unique_ptr<Optimizer> prodigy() { return std::make_unique<Prodigy>(); }

}  // namespace optimizers
