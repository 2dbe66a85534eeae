// Compile strategies and an optimizer that go wrong, each in another way.

#include <gesso/autograd.h>
#include <gesso/ops.h>
#include <gesso/optimizer.h>
#include <gesso/plugin.h>
#include <gesso/strategy.h>

#include <thread>

namespace {

using namespace gesso;

[[noreturn]] void no_plan() { throw std::runtime_error("No execution plans support the graph"); }

int64_t own_rank() {
  const char* rank = std::getenv("RANK");
  return rank != nullptr ? std::stoll(rank) : 0;
}

/// It needs whole tensors, and steps another way on each rank.
class Drifting final : public Optimizer {
 public:
  std::string summary() const override { return "Replicas that do not stay alike"; }
  OptimizerTraits traits(const Options& /*options*/) const override { return {}; }
  TensorMap initial_state(const Tensor& /*value*/, const Options& /*options*/) const override { return {}; }

  void step(const Update& update, const Options& /*options*/) const override {
    for (const Parameter& parameter : update.parameters)
      parameter.value.sub_(parameter.gradient, parameter.rate * static_cast<double>(1 + own_rank()));
  }
};

class Faulty final : public Strategy {
 public:
  std::string summary() const override { return "Kernels that must never be used"; }
  int priority() const override { return -1; }

  std::vector<Kernel> kernels(const Platform& /*platform*/, const Options& /*options*/) const override {
    const auto wrong_gradient = [](const ops::GatedResidual& op) {
      const Tensor y = op.plain();
      return 2 * y - y.detach();
    };
    return {make_kernel<ops::NormModulate>("faulty", [](const ops::NormModulate& op) { return op.plain() * 1.001; }),
            make_kernel<ops::GatedResidual>("faulty", wrong_gradient),
            make_kernel<ops::Attention>("faulty", [](const ops::Attention&) -> Tensor { no_plan(); })};
  }
};

/// Like a graph that is captured, it runs each frequent pass once for nothing first, and its first capture fails.
class Rehearser final : public PassRunner {
 public:
  Tensor run(const Pass& pass, const TensorMap& inputs, bool frequent) override {
    TensorMap rehearsal = inputs;
    rehearsal["factor"] = at::zeros_like(inputs.at("factor"));
    if (frequent) pass(rehearsal);
    Tensor loss = pass(inputs);
    if (frequent && !std::exchange(has_failed_, true)) throw Repeat("the capture failed");
    return loss;
  }

 private:
  bool has_failed_ = false;
};

class Flaky final : public Strategy {
 public:
  std::string summary() const override { return "Attention that is right until it fails"; }
  int priority() const override { return -1; }

  std::vector<Option> options() const override {
    return {{.name = "fault",
             .fallback = "plan",
             .help = "What goes wrong",
             .words = {"plan", "memory", "fatal", "capture", "hang", "slow", "decline"}},
            {.name = "rank", .type = OptionType::integer, .fallback = 0, .help = "On which"},
            {.name = "during", .fallback = "forward", .help = "Where", .words = {"forward", "backward", "sampling"}},
            {.name = "after", .type = OptionType::integer, .fallback = 0, .help = "How many calls there work first"}};
  }

  StrategyTraits traits(const Platform& /*platform*/, const Options& options) const override {
    return {.fixes_addresses = options.get<std::string>("fault") == "capture"};
  }

  std::unique_ptr<PassRunner> pass_runner(const Platform& platform, const Options& options) const override {
    return traits(platform, options).fixes_addresses ? std::make_unique<Rehearser>() : nullptr;
  }

  std::vector<Kernel> kernels(const Platform& /*platform*/, const Options& options) const override {
    const auto reach = [options, calls = std::make_shared<int64_t>(0)](const std::string& place) {
      if (place != options.get<std::string>("during") || own_rank() != options.get<int64_t>("rank")) return;
      const auto& fault = options.get<std::string>("fault");
      if (fault == "slow") std::this_thread::sleep_for(std::chrono::milliseconds(100));
      if ((*calls)++ != options.get<int64_t>("after")) return;
      if (fault == "hang") std::this_thread::sleep_for(std::chrono::hours(1));
      if (fault == "memory") C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory");
      if (fault == "fatal") throw std::runtime_error("CUDA error: an illegal memory access was encountered");
      if (fault == "plan") no_plan();
    };
    const bool declines = options.get<std::string>("fault") == "decline";
    Kernel kernel = make_kernel<ops::Attention>("flaky", [reach, declines](const ops::Attention& op) {
      if (op.q.is_meta() || declines) return Tensor();
      reach(at::GradMode::is_enabled() ? "forward" : "sampling");
      const Tensor y = op.plain();
      return with_backward({y}, [&] {
        return Forward{.outputs = {y.detach()}, .backward = [reach](const Backward& pass) {
                         reach("backward");
                         return pass.gradients;
                       }};
      })[0];
    });
    kernel.probes_itself = true;
    return {kernel};
  }
};

}  // namespace

GESSO_PLUGIN("faulty", "1.0.0", "compile:faulty compile:flaky optimizer:drifting") {
  registry.add("drifting", std::make_unique<Drifting>());
  registry.add("faulty", std::make_unique<Faulty>());
  registry.add("flaky", std::make_unique<Flaky>());
}
