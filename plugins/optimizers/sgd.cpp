#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

class Sgd final : public Optimizer {
 public:
  std::string summary() const override { return "Gradient descent, with or without momentum"; }
  OptimizerTraits traits(const Options& /*options*/) const override { return with_rates(1e-2, 1e-5, 10); }

  std::vector<Option> options() const override {
    return {number("momentum", 0, "The share of the last step that is kept", 0, highest_beta),
            flag("nesterov", false, "Whether the momentum looks one step ahead"),
            number("weight_decay", 0, "This times the weights is added to the gradient")};
  }

  TensorMap initial_state(const Tensor& value, const Options& options) const override {
    if (options.get<double>("momentum") == 0) return {};
    return {{"momentum", fp32_zeros(value, value.sizes())}};
  }

  void step(const Update& update, const Options& options) const override {
    const auto momentum = options.get<double>("momentum");
    for (const Parameter& parameter : update.parameters) {
      change_in_fp32(parameter, [&](const Tensor& value) {
        Tensor direction = parameter.gradient.to(at::kFloat).add_(value, options.get<double>("weight_decay"));
        if (momentum > 0) {
          const Tensor kept = parameter.state.at("momentum").mul_(momentum).add_(direction);
          direction = options.get<bool>("nesterov") ? direction.add_(kept, momentum) : kept;
        }
        value.sub_(direction, parameter.rate);
      });
    }
  }
};

}  // namespace

std::unique_ptr<Optimizer> sgd() { return std::make_unique<Sgd>(); }

}  // namespace optimizers
