// Shazeer and Stern, "Adafactor" (2018), with the options of transformers.

#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

/// Of the whole parameter, from a tensor that has the shape of this rank's part of it.
Tensor root_mean_square(const Tensor& x, const Parameter& parameter, const Update& update) {
  const Tensor squares = x.norm().square_();
  if (parameter.is_shard) update.sum_over_ranks(squares);
  return squares.div_(parameter.rows * c10::multiply_integers(x.sizes().slice(1))).sqrt_();
}

/// Moves the averages of the squared gradient on, and divides the gradient by their root.
void normalise(const Tensor& gradient, const Parameter& parameter, const Update& update, const Options& options) {
  const double share = std::pow(static_cast<double>(update.number), options.get<double>("decay_rate"));
  Tensor squares = gradient.square().add_(options.get<std::vector<double>>("eps")[0]);
  const auto averaged = [&](const char* name, const Tensor& now) {
    return parameter.state.at(name).mul_(1 - share).add_(now, share);
  };
  if (gradient.dim() < 2) {
    gradient.mul_(averaged("square", squares).rsqrt());
    return;
  }
  // Only a matrix is sharded along an axis that is averaged over.
  const auto mean_over_rows = [&](const Tensor& x, int64_t axis) {
    if (gradient.dim() > 2) return x.mean(axis, true);
    const Tensor sum = x.sum(axis, true);
    if (parameter.is_shard) update.sum_over_ranks(sum);
    return sum / parameter.rows;
  };
  const Tensor by_row = averaged("rows", squares.mean(-1, true));
  const Tensor by_column = averaged("columns", mean_over_rows(std::exchange(squares, {}), -2));
  gradient.mul_((by_row / mean_over_rows(by_row, -2)).rsqrt_()).mul_(by_column.rsqrt());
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
    for (const Parameter& parameter : update.parameters) {
      const Tensor change = parameter.gradient.to(at::kFloat);
      normalise(change, parameter, update, options);
      change_in_fp32(parameter, [&](const Tensor& value) {
        Tensor rate = at::full({}, options.get<bool>("relative_step") ? relative : parameter.rate, value.options());
        if (options.get<bool>("scale_parameter")) {
          rate *= root_mean_square(value, parameter, update).clamp_min(options.get<std::vector<double>>("eps")[1]);
        }
        change.mul_(rate /
                    (root_mean_square(change, parameter, update) / options.get<double>("clip_threshold")).clamp_min(1));
        if (const auto beta = options.get<double>("beta1"); beta > 0)
          change.copy_(parameter.state.at("momentum").lerp_(change, 1 - beta));
        value.sub_(change.addcmul_(value, rate, options.get<double>("weight_decay")));
      });
    }
  }
};

}  // namespace

std::unique_ptr<Optimizer> adafactor() { return std::make_unique<Adafactor>(); }

}  // namespace optimizers
