// Schedule-free steps whose size Prodigy finds, as in Logan Booker's prodigy-plus-schedule-free 2.0. The parameter lies
// between a fast point and its running average.

#include <numeric>

#include "distance.h"
#include "fused_pass.h"
#include "optimizers.h"

namespace optimizers {

using namespace gesso;

namespace {

/// The two axes of a tensor along which only the mean of its squared gradient is kept.
struct Axes {
  int64_t longest, second;
};

std::optional<Axes> factored_axes(const Tensor& value, const Options& options) {
  constexpr int64_t shortest_worth_it = 32;
  if (!options.get<bool>("factored") || value.dim() < 2) return std::nullopt;
  std::vector<int64_t> axes(value.dim());
  std::iota(axes.rbegin(), axes.rend(), 0);
  std::ranges::stable_sort(axes, std::greater(), [&](int64_t axis) { return value.size(axis); });
  return value.size(axes[0]) < shortest_worth_it ? std::nullopt : std::optional(Axes{axes[0], axes[1]});
}

/// RAdam's factor on the rate, which is 0 while the average of the squares rests on too few gradients.
double rectification(double beta, double number) {
  const double kept = std::pow(beta, number);
  const double longest = 2 / (1 - beta) - 1;
  const double length = longest - 2 * number * kept / (1 - kept);
  if (length <= 4) return 0;
  return std::sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length));
}

/// Takes out what lies along the weights, and keeps the length.
void make_orthogonal(const Tensor& change, const Tensor& weights) {
  const Tensor length = norm_of_each(change);
  change.addcmul_(weights, sum_of_each(change * weights).div_(norm_of_each(weights).square_().add_(1e-30)), -1);
  change.mul_(length / norm_of_each(change).add_(1e-30));
}

/// One step of one group.
class GroupStep {
 public:
  /// `d` scales the steps. `total_weight` is that of the group's earlier steps in its average, and is moved on.
  GroupStep(const Update& update, const Options& options, Distance& distance, double d, double rate,
            double& total_weight)
      : update_(update), options_(options), distance_(distance), size_(d) {
    const auto& beta = options.get<std::vector<double>>("betas");
    const auto number = static_cast<double>(update.number);
    square_share_ = 1 - beta[1];
    if (is("use_bias_correction")) {
      size_ *= rectification(beta[1], number);
      square_share_ /= 1 - std::pow(beta[1], number);
    }
    if (only_measures()) {
      square_share_ = 1;
      return;
    }
    const double weight = std::pow(size_ * rate, 2);
    total_weight += weight;
    if (total_weight > 0) share_ = weight / total_weight;
    if (const auto c = options.get<double>("schedulefree_c"); c > 0) share_ = std::min(1.0, share_ * (1 - beta[0]) * c);
    follows_ = 1 - beta[0] * (1 - share_);
  }

  void run(const Stack& stack) const {
    const Tensor change = stack.gradients();
    Tensor roots = roots_of_squares(stack, change);
    if (only_measures()) return;
    stack.changed("fast", [&](const Tensor& fast) {
      distance_.observe(stack, change, fast);
      normalise(change, std::exchange(roots, {}), fast, stack.first());
      move(stack, change, fast);
    });
  }

 private:
  bool is(const char* option) const { return options_.get<bool>(option); }

  /// ADOPT divides by the squares of the earlier gradients, so its first step moves nothing.
  bool only_measures() const { return is("use_adopt") && update_.number == 1; }

  /// Moves the average on, which is of the gradients times d.
  Tensor roots_of_squares(const Stack& stack, const Tensor& gradients) const {
    const auto averaged = [&](const char* name, const Tensor& squares) {
      Tensor before;
      const Tensor after = stack.changed(name, [&](const Tensor& state) {
        if (is("use_adopt")) before = state.clone();
        state.mul_(1 - square_share_).add_(squares, square_share_ * distance_.d() * distance_.d());
      });
      return before.defined() ? before : after;
    };
    const std::optional<Axes> axes = factored_axes(stack.first().value, options_);
    if (!axes) return averaged("square", gradients.square()).sqrt();
    const auto mean_along = [&](int64_t axis) {
      return at::linalg_vector_norm(gradients, 2, axis + 1, true).square_().div_(gradients.size(axis + 1));
    };
    const Tensor rows = averaged("rows", mean_along(axes->longest));
    const Tensor columns = averaged("columns", mean_along(axes->second));
    // The package counts this axis as if the longest were gone. So in a tall matrix `rows` cancels, there and here.
    const int64_t axis = axes->second - (axes->second > axes->longest ? 1 : 0);
    return (rows / rows.mean(axis + 1, true).add_(1e-30) * columns).sqrt_();
  }

  void normalise(const Tensor& change, const Tensor& roots, const Tensor& fast, const Parameter& first) const {
    const auto* eps = options_.find<double>("eps");
    change.mul_(distance_.d());
    eps != nullptr ? change.div_(roots.add_(distance_.d() * *eps)) : change.atan2_(roots).mul_(4 / M_PI);
    if (is("use_orthograd")) make_orthogonal(change, fast);
    if (eps != nullptr && is("use_stableadamw"))
      change.mul_(root_mean_square(change, first, update_).clamp_min_(1).rsqrt_());
  }

  void move(const Stack& stack, const Tensor& change, const Tensor& fast) const {
    const double rate = size_ * stack.first().rate;
    const auto decay = options_.get<double>("weight_decay");
    const bool decays_apart = decay > 0 && !is("weight_decay_by_lr");
    const Tensor values = stack.values();
    if (decay > 0 && !decays_apart) change.add_(values, decay);
    const Tensor way = (values - fast).mul_(share_).add_(change, rate * follows_);
    fast.sub_(change, rate);
    if (is("use_cautious")) {
      const Tensor agrees = change.mul_(way).sign_().clamp_min_(0);
      way.mul_(agrees).div_(sum_of_each(agrees).div_(stack.first().value.numel()).clamp_min_(1e-3));
    } else if (is("use_grams")) {
      way.mul_(change.mul_(way).sign_());
    }
    if (decays_apart) {
      fast.sub_(values, decay);
      way.add_(values, decay * follows_);
    }
    stack.set_values(values.sub_(way));
  }

  const Update& update_;
  const Options& options_;
  Distance& distance_;
  double size_;  ///< of a step at a rate of 1
  double square_share_ = 0;
  double share_ = 0;    ///< of this step in the average
  double follows_ = 0;  ///< the share of the fast point's move that the parameter makes
};

/// By the prefix of their numbers. The first parameter's group has none, so that its estimate is plain "d".
std::map<std::string, std::vector<Parameter>> groups_of(const Update& update,
                                                        const std::vector<ParameterPlace>& places) {
  std::map<std::string, std::vector<Parameter>> groups;
  for (size_t i = 0; const ParameterPlace& place : places)
    groups[place.group == places[0].group ? "" : place.group + "."].push_back(update.parameters[i++]);
  return groups;
}

class ProdigyScheduleFree final : public PlacedOptimizer {
 public:
  std::string summary() const override {
    return "Schedule-free Prodigy; leave its rate at 1. Samples and exports use its averaged weights";
  }

  OptimizerTraits traits(const Options& /*options*/) const override {
    OptimizerTraits traits = with_rates(1, 0.05, 10);
    traits.steps_separately = traits.takes_shards = false;
    return traits;
  }

  std::vector<Option> options() const override {
    Option eps = epsilon();
    eps.words = {"atan2"};
    eps.help += "; atan2 takes the angle in place of the quotient, and is not clipped";
    return {
        betas(0.9, 0.99, 0.01),
        beta3(),
        eps,
        weight_decay(0),
        flag("weight_decay_by_lr", true, "With false, the decay is not multiplied by the rate and d"),
        first_estimate(),
        estimate_factor(),
        flag("d_limiter", true, "Whether the estimate, before d_coef, is at most 19% above the last d"),
        integer("prodigy_steps", 0, "The step from which d stays as it is; 0 for never", 0),
        number("schedulefree_c", 0, "Above 1 / (1 - the first beta), the average forgets faster; 0 for the usual rule"),
        flag("split_groups", true, "Whether each network, and each new word, has its own d"),
        flag("split_groups_mean", false, "Whether all then step by the harmonic mean of those"),
        flag("factored", true, "Whether a matrix keeps only a row and a column of its squared gradients"),
        flag("use_bias_correction", false, "RAdam's correction, which is also a warm-up"),
        flag("use_stableadamw", true, "Whether a tensor's step is damped if its root mean square is above 1"),
        flag("use_speed", false, "Whether d grows with the recent progress, in place of Prodigy's quotient"),
        flag("use_cautious", false, "Whether a value stays still if its move would go against its gradient"),
        flag("use_grams", false, "Whether such a move is reversed; use_cautious wins"),
        flag("use_adopt", false, "Whether a gradient is divided by the earlier ones' squares alone"),
        flag("use_orthograd", false, "Whether a step is made orthogonal to the weights")};
  }

  TensorMap initial_state_at(const Tensor& value, const ParameterPlace& /*place*/,
                             const Options& options) const override {
    TensorMap state = Distance::initial_state(value, options);
    state["fast"] = value.to(at::kFloat, false, /*copy=*/true);
    if (const std::optional<Axes> axes = factored_axes(value, options)) {
      state["rows"] = zeros_without(value, axes->longest);
      state["columns"] = zeros_without(value, axes->second);
    } else {
      state["square"] = fp32_zeros(value, value.sizes());
    }
    return state;
  }

  void step_at(const Update& update, const std::vector<ParameterPlace>& places, const Options& options) const override {
    const auto groups = groups_of(update, places);
    std::vector<Distance> distances;
    double inverses = 0;
    for (const auto& [prefix, parameters] : groups) {
      if (distances.empty() || options.get<bool>("split_groups"))
        inverses += 1 / distances.emplace_back(prefix, update, options).d();
    }
    const double mean = static_cast<double>(distances.size()) / inverses;
    for (size_t i = 0; const auto& [prefix, parameters] : groups) {
      Distance& distance = distances[std::min(i++, distances.size() - 1)];
      // The rates within a group keep their ratio, so one of them weighs the step for all.
      const GroupStep step(update, options, distance, options.get<bool>("split_groups_mean") ? mean : distance.d(),
                           parameters[0].rate, update.numbers[prefix + "total_weight"]);
      for (const Stack& stack : stacks_of(parameters)) step.run(stack);
    }
    Distance::move_on(distances);
  }

 protected:
  double toward_fast(const Options& options) const override { return toward_average(options); }
};

}  // namespace

std::unique_ptr<Optimizer> prodigy_schedule_free() { return std::make_unique<ProdigyScheduleFree>(); }

}  // namespace optimizers
