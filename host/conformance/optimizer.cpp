#include <gesso/optimizer.h>

#include "config/components.h"
#include "conformance/checks.h"

namespace gesso::conformance {
namespace {

/// All that the host keeps for an optimizer.
struct Run {
  std::vector<Parameter> parameters;
  std::map<std::string, double> numbers;
  int64_t steps = 0;

  /// At other addresses, as after a resume.
  Run copy() const {
    Run other = *this;
    for (Parameter& parameter : other.parameters) {
      parameter.value = parameter.value.clone();
      for (auto& [name, tensor] : parameter.state) tensor = tensor.clone();
    }
    return other;
  }

  Tensor values() const {
    Tensors rows;
    for (const Parameter& parameter : parameters) rows.push_back(parameter.value.flatten().to(at::kFloat));
    return at::cat(rows);
  }
};

/// Steps towards zero: each gradient is its value, that of half the sum of squares.
class Bowl {
 public:
  Bowl(const Optimizer& optimizer, at::Device device)
      : optimizer_(optimizer), options_(default_options(optimizer)), device_(device) {}

  OptimizerTraits traits() const { return optimizer_.traits(options_); }
  TensorMap initial_state(const Tensor& value) const { return optimizer_.initial_state(value, options_); }

  Run start(const Tensors& values) const {
    Run run;
    for (const Tensor& value : values)
      run.parameters.push_back({.value = value.clone(), .state = initial_state(value), .rows = value.size(0)});
    return run;
  }

  /// Small, so that a step is large beside their rounding. The first has rows of `shard_alignment` values.
  Tensors values() const {
    at::manual_seed(0);
    Tensors all;
    for (const Shape& shape : {Shape{5, shard_alignment}, {37}, {6, 3, 3, 3}})
      all.push_back((0.01 * at::randn(shape)).to(device_));
    return all;
  }

  using Sum = std::function<void(const Tensor&)>;

  void step(Run& run, size_t first, size_t end, const Sum& sum) const {
    Update update{.number = run.steps + 1, .numbers = run.numbers, .sum_over_ranks = sum};
    for (size_t i = first; i < end; ++i) {
      Parameter& parameter = update.parameters.emplace_back(run.parameters[i]);
      parameter.gradient = parameter.value.clone();
      parameter.rate = traits().default_rate;
      parameter.seed = 0x9e3779b97f4a7c15 * (100 * update.number + i);
    }
    optimizer_.step(update, options_);
  }

  Run after(int64_t steps, Run run, bool separately = false) const {
    const size_t together = separately ? 1 : run.parameters.size();
    for (const int64_t end = run.steps + steps; run.steps < end; ++run.steps) {
      for (size_t i = 0; i < run.parameters.size(); i += together) step(run, i, i + together, [](const Tensor&) {});
    }
    return run;
  }

 private:
  const Optimizer& optimizer_;
  Options options_;
  at::Device device_;
};

void require_descent(const Bowl& bowl) {
  const Run start = bowl.start(bowl.values());
  const auto share = (bowl.after(50, start.copy()).values().norm() / start.values().norm()).square().item<double>();
  if (!(share < 1)) fail("After 50 steps at the default rate, the loss is ", share, " times the first.");
  const Run still = bowl.after(3, bowl.start({at::zeros_like(bowl.values()[0])}));
  if (!still.values().isfinite().all().item<bool>()) fail("A gradient of zero gives values that are not finite.");
}

void require_declared_state(const Bowl& bowl) {
  const auto outline = [](const TensorMap& state) {
    std::string text = "{";
    for (const auto& [name, tensor] : state) text += concat(" ", name, ": ", tensor.scalar_type(), tensor.sizes());
    return text + " }";
  };
  for (const Parameter& parameter : bowl.after(3, bowl.start(bowl.values())).parameters) {
    const std::string planned = outline(bowl.initial_state(parameter.value.to(at::kMeta)));
    if (outline(parameter.state) != planned)
      fail("The planner is told ", planned, ", but after three steps the state is ", outline(parameter.state), ".");
  }
}

void require_exact_resume(const Bowl& bowl) {
  const Run halfway = bowl.after(5, bowl.start(bowl.values()));
  const Run saved = halfway.copy();
  const Tensor unbroken = bowl.after(5, halfway).values();
  require_close("The values after a resume", bowl.after(5, saved).values(), unbroken, 0);
}

/// Steps the ranks in turn. One that asks for a sum which is not yet known adds its term, and all then start again.
void step_ranks(const Bowl& bowl, std::vector<Run>& ranks) {
  struct Waiting {};
  for (Tensors sums;;) {
    std::vector<Run> stepped;
    Tensors terms;
    for (const Run& rank : ranks) {
      size_t asked = 0;
      try {
        bowl.step(stepped.emplace_back(rank.copy()), 0, 1, [&](const Tensor& term) {
          if (asked < sums.size()) return void(term.copy_(sums[asked++]));
          terms.push_back(term.clone());
          throw Waiting();
        });
        ++stepped.back().steps;
      } catch (const Waiting&) {
        continue;
      }
    }
    if (terms.empty()) return void(ranks = std::move(stepped));
    if (terms.size() != ranks.size()) fail("Only some of the ranks call sum_over_ranks.");
    sums.push_back(at::stack(terms).sum(0));
  }
}

void require_same_on_shards(const Bowl& bowl) {
  constexpr int64_t steps = 20;
  const Tensor whole = bowl.values()[0];
  std::vector<Run> ranks;
  for (const auto& [first, end] : {std::pair(0, 3), {3, 5}, {6, 6}}) {
    Parameter& shard = ranks.emplace_back(bowl.start({whole.slice(0, first, end)})).parameters[0];
    shard.rows = whole.size(0);
    shard.first_row = first;
    shard.is_shard = true;
  }
  for (int64_t step = 0; step < steps; ++step) step_ranks(bowl, ranks);
  require_close("The change on three shards", at::cat({ranks[0].values(), ranks[1].values()}) - whole.flatten(),
                bowl.after(steps, bowl.start({whole})).values() - whole.flatten(), rounding);
}

/// Each value rounds one way or the other, so the mean change has a standard deviation of at most this.
void require_unbiased_bf16(const Bowl& bowl, at::Device device) {
  constexpr double spacing = 0x1p-8;  // of bf16 below 1
  const Tensor ones = at::ones({64, 16384}, at::device(device));
  const auto mean_change = [&](at::ScalarType type) {
    return (1 - bowl.after(1, bowl.start({ones.to(type)})).values().to(at::kDouble)).mean().item<double>();
  };
  const double exact = mean_change(at::kFloat);
  const double rounded = mean_change(at::kBFloat16);
  const double deviation = std::sqrt(spacing * std::min(std::abs(exact), spacing) / static_cast<double>(ones.numel()));
  if (!(std::abs(rounded - exact) <= 5 * deviation + 0x1p-24))
    fail("A step changes fp32 values by ", exact, ", but bf16 values by ", rounded, " on average. Round at random.");
}

}  // namespace

void check_optimizer(Suite& suite, const std::string& name) {
  const at::NoGradGuard no_grad;
  const Bowl bowl(dynamic_cast<const Optimizer&>(suite.catalog().get(kind::optimizer, name)), suite.device().get());
  const OptimizerTraits traits = bowl.traits();
  const auto check_trait = [&](bool declared, const std::string& claim, const std::function<void()>& test) {
    declared ? void(suite.check(claim, test)) : Suite::skip(claim, "its traits do not say so");
  };

  suite.check("it descends", [&] { require_descent(bowl); });
  suite.check("its state has the declared bytes", [&] { require_declared_state(bowl); });
  suite.check("it resumes exactly", [&] { require_exact_resume(bowl); });
  check_trait(traits.steps_separately, "it can step one parameter at a time", [&] {
    const Run start = bowl.start(bowl.values());
    require_close("The change", bowl.after(20, start.copy(), true).values() - start.values(),
                  bowl.after(20, start.copy()).values() - start.values(), rounding);
  });
  check_trait(traits.takes_shards, "it is right on shards", [&] { require_same_on_shards(bowl); });
  check_trait(traits.takes_bf16, "it rounds bf16 without bias",
              [&] { require_unbiased_bf16(bowl, suite.device().get()); });
}

}  // namespace gesso::conformance
