// Components with the mistakes that `gesso check-plugin` is there to find.

#include <gesso/plugin.h>

#include "toy.h"

namespace {

using namespace toy;

/// It draws from the global generator, as a hand-written dropout would.
struct NoisyMixer {
  NoisyMixer(const Scope& scope, int64_t width) : mixer(scope, width) {}

  Tensors operator()(const Tensors& inputs) const {
    const Tensor y = mixer(inputs)[0];
    return {y.is_meta() ? y : y + at::randn_like(y)};
  }

  Mixer mixer;
};

class Noisy final : public ToyFamily<NoisyMixer> {
 public:
  std::vector<Exclusion> exclusions() const override { return {{"Mixr", "It is misspelt"}}; }
};

/// It fetches a weight once, and keeps the tensor.
struct HoardingMixer {
  HoardingMixer(const Scope& scope, int64_t width) : mixer(scope, width) {}

  Tensors operator()(const Tensors& inputs) const {
    const Tensor y = mixer(inputs)[0];
    if (y.is_meta()) return {y};
    if (!kept.defined()) kept = mixer.q_norm.get().sum();
    return {y * kept};
  }

  Mixer mixer;
  mutable Tensor kept;
};

/// It climbs, counts its own steps, grows its state, mixes its parameters and rounds to the nearest.
class Climber final : public Momentum {
 public:
  OptimizerTraits traits(const Options& /*options*/) const override {
    return {.takes_shards = true, .takes_bf16 = true};
  }

  void step(const Update& update, const Options& /*options*/) const override {
    double values = 0;
    for (const Parameter& one : update.parameters) values += static_cast<double>(one.value.numel());
    for (const Parameter& one : update.parameters) {
      one.value.add_(one.gradient, one.rate * (std::log1p(values) + std::sin(++calls_)));
      one.state.at("velocity").resize_({update.number});
    }
  }

 private:
  mutable int64_t calls_ = 0;
};

/// It counts its calls, as PyTorch's schedulers do, and divides by a warm-up that may be 0.
class Counter final : public Scheduler {
 public:
  std::string summary() const override { return "Falls with each call"; }

  double rate(const Schedule& at, const Options& /*options*/) const override {
    return at.peak / static_cast<double>(++calls_ * at.warmup);
  }

 private:
  mutable int64_t calls_ = 0;
};

class Mistyped final : public Momentum {
 public:
  std::vector<Option> options() const override { return {{"momentum", OptionType::number, 1, "Its share"}}; }
};

}  // namespace

GESSO_PLUGIN("sloppy", "1.0.0", "family:noisy family:hoarding optimizer:climber optimizer:mistyped scheduler:counter") {
  registry.add("noisy", std::make_unique<Noisy>());
  registry.add("hoarding", std::make_unique<ToyFamily<HoardingMixer>>());
  registry.add("climber", std::make_unique<Climber>());
  registry.add("mistyped", std::make_unique<Mistyped>());
  registry.add("counter", std::make_unique<Counter>());
}
