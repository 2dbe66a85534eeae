#include <gesso/optimizer.h>
#include <gesso/runtime/on_host.h>

#include "support.h"

using namespace gesso;

namespace {

constexpr double rate = 0.05;

/// LibTorch's own AdamW, and Lion as its paper has it. Both have the bundled plugin's default options.
struct PlainStep {
  explicit PlainStep(const Tensor& start)
      : value(start.to(at::kFloat, false, /*copy=*/true)), mean(at::zeros_like(value)), square(mean.clone()) {}

  void apply(const std::string& name, const Tensor& gradient, int64_t number) const {
    if (name.starts_with("adamw")) {
      return at::_fused_adamw_({value}, {gradient}, {mean}, {square}, {}, {at::scalar_tensor(number)}, rate, 0.9, 0.999,
                               0.01, 1e-8, false, false);
    }
    value.sub_(mean.lerp(gradient, 0.1).sign(), rate);
    mean.lerp_(gradient, 0.01);
  }

  Tensor value, mean, square;
};

const Optimizer& named(const std::string& name) {
  static Catalog catalog({}, {}, host_options);
  return dynamic_cast<const Optimizer&>(catalog.get(kind::optimizer, name));
}

/// How far three steps on tensors of awkward sizes are from the plain ones, as a share of their length.
double error_of(const std::string& name, at::ScalarType type, at::Device device) {
  const Optimizer& optimizer = named(name);
  const Options options = default_options(optimizer);
  at::manual_seed(0);
  std::vector<Parameter> parameters;
  std::vector<PlainStep> plain;
  for (const int64_t size : {1, 31, 33, 255, 256, 257, 2049, 700}) {
    const Tensor value = (0.01 * at::randn({size})).to(device, type);
    parameters.push_back(
        {.value = value, .state = optimizer.initial_state(value, options), .rate = rate, .rows = size});
    plain.emplace_back(value.cpu());
  }
  std::map<std::string, double> numbers;
  for (int64_t number = 1; number <= 3; ++number) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      // They keep their signs, so that rounding the state never turns one of Lion's steps around.
      const Tensor gradient = (plain[i].value.sign() * -(0.5 + at::rand_like(plain[i].value))).to(type);
      parameters[i].gradient = gradient.to(device);
      plain[i].apply(name, gradient.to(at::kFloat), number);
    }
    optimizer.step({.parameters = parameters, .number = number, .numbers = numbers}, options);
    for (size_t i = 0; i < parameters.size() && number == 1 && name.ends_with("8bit"); ++i) {
      const Tensor blocks = at::constant_pad_nd(plain[i].mean, {0, -plain[i].mean.numel() & 255}).view({-1, 256});
      CHECK(test::relative_error(parameters[i].state.at("mean.scale").cpu(), blocks.abs().amax(1)) < 1e-6);
    }
  }
  double worst = 0;
  for (size_t i = 0; i < parameters.size(); ++i)
    worst = std::max(worst, test::relative_error(parameters[i].value.to(at::kCPU, at::kFloat), plain[i].value));
  return worst;
}

/// One tensor under an optimizer that steps ahead.
struct Stepped {
  Stepped(const std::string& name, const Tensor& start)
      : optimizer(named(name)),
        options(default_options(optimizer)),
        parameter{.value = start.clone(),
                  .state = optimizer.initial_state(start, options),
                  .rate = optimizer.traits(options).default_rate} {}

  void step(const Tensor& gradient, const StepsAhead::Clipping& clipping, bool counts) {
    parameter.gradient = gradient;
    static_cast<const StepsAhead*>(optimizer.extension(StepsAhead::name))
        ->step_ahead({.parameters = {parameter}, .number = applied + 1, .numbers = numbers}, clipping, options);
    applied += counts ? 1 : 0;
  }

  const Optimizer& optimizer;
  Options options;
  Parameter parameter;
  std::map<std::string, double> numbers;
  int64_t applied = 0;
};

}  // namespace

TEST_CASE("own kernels: a step that is queued ahead clips as the host does, and changes nothing unless it is finite" *
          doctest::test_suite("ops")) {
  const at::Device device = test::device().get();
  const OnHost outside_the_pool;
  for (const std::string name : {"adamw", "lion8bit", "sgd", "prodigy", "schedule_free"}) {
    CAPTURE(name);
    const Tensor start = at::randn({700}).to(device) / 1000;
    const Tensor gradient = at::randn({700}).to(device);
    Stepped by_host(name, start);
    Stepped ahead(name, start);
    for (const float loss : {1.0F, NAN, 2.0F, INFINITY}) {
      const Tensor totals = at::stack({at::full({}, loss, gradient.options()), (8 * gradient).square().sum()});
      ahead.step(8 * gradient, {.totals = totals, .factor = 0.125, .most_norm = 3, .most_value = 0.1},
                 std::isfinite(loss));
      if (std::isfinite(loss)) by_host.step((gradient * 3 / gradient.norm()).clamp(-0.1, 0.1), {}, true);
    }
    CHECK(test::relative_error(ahead.parameter.value - start, by_host.parameter.value - start) < 1e-3);
    for (const auto& [key, number] : by_host.numbers)
      CHECK(ahead.numbers.at(key) == doctest::Approx(number).scale(0).epsilon(1e-3));
  }
}

TEST_CASE("own kernels: an EMA follows the weights that are meant for use" * doctest::test_suite("ops")) {
  const at::Device device = test::device().get();
  const OnHost outside_the_pool;
  for (const auto& [name, type] : {std::pair("adamw", at::kBFloat16), {"schedule_free", at::kFloat}}) {
    Stepped one(name, (at::randn({700}) / 1000).to(device, type));
    for (int i = 0; i < 3; ++i) one.step(at::randn({700}).to(device, type), {}, true);
    const Tensor averaged = one.optimizer.averaged(one.parameter, one.options);
    const Tensor used = averaged.defined() ? averaged : one.parameter.value.to(at::kFloat);
    for (const double share : {1.0, 0.3}) {
      const Tensor average = (at::randn({700}) / 1000).to(device);
      const Tensor expected = average.lerp(used, share);
      static_cast<const MovesAverages*>(one.optimizer.extension(MovesAverages::name))
          ->move_averages({one.parameter}, {average}, share, one.options);
      CHECK_MESSAGE(test::relative_error(average, expected) < 1e-6, name);
    }
  }
}

TEST_CASE("own kernels: each for optimizers agrees with the plain step" * doctest::test_suite("ops")) {
  const at::Device device = test::device().get();
  const OnHost outside_the_pool;  // where a sanitizer sees the end of each tensor
  for (const std::string name : {"adamw", "lion", "adamw8bit", "lion8bit"}) {
    CHECK_MESSAGE(error_of(name, at::kFloat, device) < (name.ends_with("8bit") ? 1e-2 : 1e-5), name);
    CHECK_MESSAGE(error_of(name, at::kBFloat16, device) < 1e-2, name);
  }
}
