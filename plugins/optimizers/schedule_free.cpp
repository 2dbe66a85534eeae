// Defazio et al., "The Road Less Scheduled" (2024). The parameter lies between a fast point and its running average.

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

class ScheduleFree final : public OptimizerOfPasses {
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

  void step_ahead(const Update& update, const Clipping& clipping, const Options& options) const override {
    const auto& beta = options.get<std::vector<double>>("betas");
    const auto number = static_cast<double>(update.number);
    const Tensor shares = fp32_zeros(update.parameters.at(0).value, std::ssize(update.parameters));
    std::vector<Parameter> tensors = update.parameters;
    std::vector<Parameter> single_numbers;
    for (int64_t i = 0; Parameter & one : tensors) {
      const Tensor share = one.state["share"] = shares.narrow(0, i++, 1);
      single_numbers.push_back({.value = share, .gradient = share, .state = {{"share", share}}, .rate = one.rate});
      for (const char* name : {"highest_rate", "total_weight"}) single_numbers.back().state[name] = one.state.at(name);
    }
    run_pass(AverageShares{options.get<double>("weight_lr_power"), std::pow(number, options.get<double>("r"))},
             single_numbers, clipping);
    run_pass(ScheduleFreeStep{.beta1 = narrow(beta[0]),
                              .square_share = narrow(1 - beta[1]),
                              .root_correction = narrow(1 / std::sqrt(1 - std::pow(beta[1], number))),
                              .epsilon = narrow(options.get<double>("eps")),
                              .decay = narrow(options.get<double>("weight_decay"))},
             tensors, clipping);
  }

 protected:
  double toward_fast(const Options& options) const override { return toward_average(options); }
};

}  // namespace

std::unique_ptr<Optimizer> schedule_free() { return std::make_unique<ScheduleFree>(); }

}  // namespace optimizers
