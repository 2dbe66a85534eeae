// Rectified Adam (Liu et al., 2020) with decoupled weight decay. It needs no warm-up, because it leaves out the
// adaptive step size until there are enough gradients to estimate it.

#include <gesso/optimizer.h>
#include <gesso/plugin.h>

#include <cmath>

namespace {

using namespace gesso;

/// The paper's r, or 0 while the variance of the step size is still unbounded.
double rectification(double beta2, double step) {
  const double most = 2 / (1 - beta2) - 1;
  const double length = most - 2 * step * std::pow(beta2, step) / (1 - std::pow(beta2, step));
  if (length <= 5) return 0;
  return std::sqrt((length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length));
}

class RAdam final : public Optimizer {
 public:
  std::string summary() const override { return "Rectified Adam, with decoupled weight decay"; }

  // The host checks the config against these, and the web form shows them.
  std::vector<Option> options() const override {
    using enum OptionType;
    return {{"betas", numbers, std::vector{0.9, 0.999}, "How slowly the two averages forget", 0, 0.999999},
            {"eps", number, 1e-8, "Added to the root of the squares' average", 1e-30, 1},
            {"weight_decay", number, 0.0, "Each step shrinks the weights by this times the rate", 0, 10}};
  }

  // Each value's step depends on that value alone, so the host may offload and shard the state.
  OptimizerTraits traits(const Options& /*options*/) const override {
    return {.default_rate = 1e-4, .lowest_rate = 1e-7, .highest_rate = 1e-2, .takes_shards = true};
  }

  TensorMap initial_state(const Tensor& value, const Options& /*options*/) const override {
    return {{"mean", at::zeros_like(value)}, {"squares", at::zeros_like(value)}};
  }

  void step(const Update& update, const Options& options) const override {
    const auto& betas = options.get<std::vector<double>>("betas");
    const auto step = static_cast<double>(update.number);
    const double trust = rectification(betas[1], step);
    for (const Parameter& parameter : update.parameters) {
      const Tensor& gradient = parameter.gradient;
      const Tensor mean = parameter.state.at("mean").lerp_(gradient, 1 - betas[0]);
      const Tensor squares = parameter.state.at("squares").lerp_(gradient.square_(), 1 - betas[1]);
      const double rate = parameter.rate / (1 - std::pow(betas[0], step));
      parameter.value.mul_(1 - parameter.rate * options.get<double>("weight_decay"));
      if (trust == 0) {
        parameter.value.sub_(mean, rate);
      } else {
        const Tensor spread = squares.sqrt().add_(options.get<double>("eps"));
        parameter.value.addcdiv_(mean, spread, -rate * trust * std::sqrt(1 - std::pow(betas[1], step)));
      }
    }
  }
};

}  // namespace

GESSO_PLUGIN("radam", "1.0.0", "optimizer:radam") { registry.add("radam", std::make_unique<RAdam>()); }
