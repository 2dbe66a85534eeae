// Latent consistency distillation (Luo et al., 2023) into an adapter, whose teacher is the model without it.

#include "objectives.h"

namespace objectives {
namespace {

double timesteps_of(const Model& model) { return model.noise_level(1).time + 1; }

/// The consistency function: the clean latent that a prediction implies, and at time 0 the input itself.
Tensor consistent(const Level& level, const Tensor& noisy, const Tensor& prediction) {
  constexpr double time_scale = 10;
  constexpr double data_variance = 0.25;
  const Tensor time = time_scale * level.time;
  const Tensor total = time.square() + data_variance;
  return data_variance / total * noisy + time / total.sqrt() * level.implied(noisy, prediction).first;
}

class Lcm final : public Objective {
 public:
  std::string summary() const override {
    return "Latent consistency distillation: an adapter that draws in 4 to 8 steps with the lcm sampler";
  }

  std::vector<Option> options() const override {
    return {{"cfg_range", OptionType::numbers, std::vector{4.0, 16.0}, "The teacher's CFG scale is drawn between these",
             1, 100},
            {"ddim_steps", OptionType::integer, 50,
             "The teacher's steps from noise to an image; the lcm sampler expects 50", 1, 1000},
            {.name = "loss",
             .fallback = "l2",
             .help = "huber is l2 for small errors and l1 for large ones",
             .words = {"l2", "huber"}},
            {"huber_c", OptionType::number, 0.001, "Where it turns from l2 to l1", 1e-6, 100}};
  }

  ObjectiveTraits traits(const Options& /*options*/) const override {
    return {.evaluations = 3, .needs_base = true, .prompts = {{"none", std::nullopt}}};
  }

  std::string obstacle(const Model& model, const Options& /*options*/) const override {
    return std::ranges::count(model.info().samplers, "lcm") > 0 ? "" : "it has no lcm sampler. Use SD 1.5 or SDXL";
  }

  std::map<std::string, double> draw(const Model& model, double position, uint64_t seed,
                                     const Options& options) const override {
    const double count = timesteps_of(model);
    const auto steps = std::min(count, static_cast<double>(options.get<int64_t>("ddim_steps")));
    const double stride = std::floor(count / steps);
    const double time = (std::min(std::floor(position * steps), steps - 1) + 1) * stride - 1;
    const auto level_at = [&](double at) { return model.noise_level((std::max(at, 0.0) + 0.5) / count); };
    std::map<std::string, double> numbers = numbers_of(level_at(time));
    numbers.merge(numbers_of(level_at(time - stride), "next_"));
    const auto& range = options.get<std::vector<double>>("cfg_range");
    numbers["cfg"] = std::lerp(range[0], range[1], std::ldexp(static_cast<double>(seed), -64));
    return numbers;
  }

  Tensor loss(ObjectivePass& pass, const Options& options) const override {
    const TensorMap& batch = pass.batch();
    const Level level(batch);
    const Level next(batch, "next_");
    const Conditioning& caption = pass.conditioning();
    const Tensor noisy = level.noised(batch.at("latents"), batch.at("noise"));

    const Tensor towards = pass.evaluate(noisy, level.time, caption, 0);
    const Tensor away = pass.evaluate(noisy, level.time, pass.conditioning_with("none"), 0);
    const auto [clean, noise] = level.implied(noisy, away + batch.at("cfg") * (towards - away));
    const Tensor stepped = next.noised(clean, noise);
    const Tensor target = consistent(next, stepped, pass.evaluate(stepped, next.time, caption, 1));

    const Tensor squares = (consistent(level, noisy, pass.predict(noisy, level.time, caption)) - target).square();
    const auto c = options.get<double>("huber_c");
    return masked_mean(options.get<std::string>("loss") == "l2" ? squares : squares / ((squares + c * c).sqrt() + c),
                       pass);
  }
};

}  // namespace

std::unique_ptr<Objective> lcm() { return std::make_unique<Lcm>(); }

}  // namespace objectives
