// Defazio et al., "The Road Less Scheduled" (2024). The parameter lies between a fast point and its running average.

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

class ScheduleFree final : public Optimizer {
 public:
  std::string summary() const override { return "Schedule-free AdamW; samples and exports use its averaged weights"; }
  OptimizerTraits traits(const Options& /*options*/) const override { return with_rates(5e-4, 1e-6, 5e-2); }

  std::vector<Option> options() const override {
    return {betas(0.9, 0.999, 0.01), epsilon(), weight_decay(0),
            number("r", 0, "A step's weight in the average grows as its number to this power", 0, 10),
            number("weight_lr_power", 2, "And as the highest rate so far to this power", 0, 10)};
  }

  TensorMap initial_state(const Tensor& value, const Options& /*options*/) const override {
    const auto wide = value.options().dtype(at::kDouble);
    return {{"fast", value.to(at::kFloat, false, /*copy=*/true)},
            {"square", fp32_zeros(value, value.sizes())},
            {"highest_rate", at::zeros({1}, wide)},
            {"total_weight", at::zeros({1}, wide)}};
  }

  void step(const Update& update, const Options& options) const override {
    const auto& beta = options.get<std::vector<double>>("betas");
    const auto number = static_cast<double>(update.number);
    for (const Parameter& parameter : update.parameters) {
      const TensorMap& state = parameter.state;
      const Tensor weight =
          state.at("highest_rate").clamp_min_(parameter.rate).pow(options.get<double>("weight_lr_power")) *
          std::pow(number, options.get<double>("r"));
      const Tensor share = (weight / state.at("total_weight").add_(weight).clamp_min(1e-300)).to(at::kFloat);

      const Tensor direction = parameter.gradient.to(at::kFloat);
      state.at("square").mul_(beta[1]).addcmul_(direction, direction, 1 - beta[1]);
      direction.div_((state.at("square") / (1 - std::pow(beta[1], number))).sqrt_().add_(options.get<double>("eps")));
      change_in_fp32(parameter, [&](const Tensor& value) {
        direction.add_(value, options.get<double>("weight_decay"));
        value.lerp_(state.at("fast"), share).addcmul_(direction, beta[0] * (1 - share) - 1, parameter.rate);
      });
      state.at("fast").sub_(direction, parameter.rate);
    }
  }

  Tensor averaged(const Parameter& parameter, const Options& options) const override {
    const double beta = options.get<std::vector<double>>("betas")[0];
    return at::lerp(parameter.value.to(at::kFloat), parameter.state.at("fast"), 1 - 1 / beta);
  }
};

}  // namespace

std::unique_ptr<Optimizer> schedule_free() { return std::make_unique<ScheduleFree>(); }

}  // namespace optimizers
