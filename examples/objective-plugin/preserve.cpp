// An objective: the usual loss where an image's mask is white, and where it is black, the distance to what the base
// model predicts. An adapter then learns the subject, and is kept from learning the background.

#include <gesso/objective.h>
#include <gesso/plugin.h>

namespace {

using namespace gesso;

class Preserve final : public Objective {
 public:
  std::string summary() const override { return "Learns inside the masks, and stays as the base model outside them"; }

  std::vector<Option> options() const override {
    return {{"outside", OptionType::number, 1.0, "The weight of the distance to the base model outside the mask", 0},
            {"inside", OptionType::number, 0.1, "The same inside it, where that works against the usual loss", 0}};
  }

  ObjectiveTraits traits(const Options& /*options*/) const override { return {.evaluations = 1, .needs_base = true}; }

  std::map<std::string, double> draw(const Model& model, double position, uint64_t /*seed*/,
                                     const Options& /*options*/) const override {
    const NoiseLevel level = model.noise_level(position);
    return {{"time", level.time},
            {"alpha", level.signal},
            {"sigma", level.noise},
            {"target_signal", level.target_signal},
            {"target_noise", level.target_noise}};
  }

  Tensor loss(ObjectivePass& pass, const Options& options) const override {
    const auto of = [&](const char* name) { return pass.batch().at(name); };
    const Tensor noisy = of("alpha") * of("latents") + of("sigma") * of("noise");
    const Tensor target = of("target_signal") * of("latents") + of("target_noise") * of("noise");
    const Tensor base = pass.evaluate(noisy, of("time"), pass.conditioning(), /*strength=*/0);
    const Tensor prediction = pass.predict(noisy, of("time"), pass.conditioning());

    const Tensor mask = of("mask");
    const Tensor holding = options.get<double>("inside") * mask + options.get<double>("outside") * (1 - mask);
    return (mask * (prediction - target).square() + holding * (prediction - base).square()).mean({1, 2, 3});
  }
};

}  // namespace

GESSO_PLUGIN("preserve", "1.0.0", "objective:preserve") { registry.add("preserve", std::make_unique<Preserve>()); }
