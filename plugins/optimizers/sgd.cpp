#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

class Sgd final : public OptimizerOfPasses {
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

  void step_ahead(const Update& update, const Clipping& clipping, const Options& options) const override {
    run_pass(SgdStep{.momentum = narrow(options.get<double>("momentum")),
                     .decay = narrow(options.get<double>("weight_decay")),
                     .nesterov = options.get<bool>("nesterov")},
             update.parameters, clipping);
  }
};

}  // namespace

std::unique_ptr<Optimizer> sgd() { return std::make_unique<Sgd>(); }

}  // namespace optimizers
