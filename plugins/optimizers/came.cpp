// Luo et al., "CAME" (2023): Adafactor with momentum, which steps less where the updates stray from that momentum.

#include "fused_pass.h"
#include "optimizers.h"
#include "stack.h"

namespace optimizers {

using namespace gesso;

namespace {

class Came final : public AveragingOptimizer {
 public:
  std::string summary() const override { return "Adafactor with momentum, and smaller steps where they disagree"; }
  OptimizerTraits traits(const Options& /*options*/) const override { return with_rates(5e-5, 1e-8, 2e-3); }

  std::vector<Option> options() const override {
    return {{.name = "betas",
             .type = OptionType::numbers,
             .fallback = std::vector{0.9, 0.999, 0.9999},
             .help = "How slowly the averages move: of the update, the squared gradient and the instability",
             .min = 0,
             .max = highest_beta},
            {.name = "eps",
             .type = OptionType::numbers,
             .fallback = std::vector{1e-30, 1e-16},
             .help = "Added to the squared gradient, and to the instability",
             .min = 1e-32},
            clip_threshold(),
            weight_decay(0)};
  }

  TensorMap initial_state(const Tensor& value, const Options& /*options*/) const override {
    TensorMap state = squares_.initial_state(value);
    if (value.dim() >= 2) state.merge(instability_.initial_state(value));
    state["momentum"] = fp32_zeros(value, value.sizes());
    return state;
  }

  void step(const Update& update, const Options& options) const override {
    for (const Stack& stack : stacks_of(update.parameters)) {
      const Tensor change = direction(stack, update, options);
      const double rate = stack.first().rate;
      const Tensor values = stack.values();
      stack.set_values(values.sub_(change.add_(values, options.get<double>("weight_decay")), rate));
    }
  }

 private:
  Tensor direction(const Stack& stack, const Update& update, const Options& options) const {
    const auto& beta = options.get<std::vector<double>>("betas");
    const auto& eps = options.get<std::vector<double>>("eps");
    const Tensor change = stack.gradients();
    for (const Tensor& factor : squares_.inverse_roots(change.square().add_(eps[0]), 1 - beta[1], stack, update))
      change.mul_(factor);
    change.div_(
        root_mean_square(change, stack.first(), update).div_(options.get<double>("clip_threshold")).clamp_min_(1));
    const Tensor momentum = stack.changed("momentum", [&](const Tensor& state) { state.lerp_(change, 1 - beta[0]); });
    if (stack.first().value.dim() < 2) return change.copy_(momentum);
    const Tensors confidence =
        instability_.inverse_roots(change.sub_(momentum).square_().add_(eps[1]), 1 - beta[2], stack, update);
    return change.copy_(momentum).mul_(confidence[0]).mul_(confidence[1]);
  }

  FactoredAverage squares_, instability_{"instability."};
};

}  // namespace

std::unique_ptr<Optimizer> came() { return std::make_unique<Came>(); }

}  // namespace optimizers
