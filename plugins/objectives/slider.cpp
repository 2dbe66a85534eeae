// A concept slider (Gandikota et al., 2023) in ai-toolkit's form: the images only give noised latents to work on.

#include "objectives.h"

namespace objectives {
namespace {

/// `x` with each image's mean and deviation of `other`.
Tensor distributed_like(const Tensor& x, const Tensor& other) {
  const auto moments = [](const Tensor& of) {
    const Tensor mean = of.mean({1, 2, 3}, /*keepdim=*/true);
    return std::pair(mean, (of - mean).square().mean({1, 2, 3}, /*keepdim=*/true).sqrt());
  };
  const auto [mean, deviation] = moments(x);
  const auto [other_mean, other_deviation] = moments(other);
  return (x - mean) / (deviation + 1e-8) * other_deviation + other_mean;
}

class Slider final : public Objective {
 public:
  std::string summary() const override {
    return "A concept slider: an adapter whose strength moves one attribute, both ways";
  }

  std::vector<Option> options() const override {
    return {{.name = "positive", .help = "The prompt that a positive strength moves towards"},
            {.name = "negative", .help = "The prompt that a negative strength moves towards"},
            {.name = "target", .fallback = "", .help = "The prompt whose images are moved, such as \"a person\""},
            {.name = "anchor", .help = "A prompt whose images are to stay as they are"},
            {"scale", OptionType::number, 3.0, "How far a strength of 1 moves, as a CFG scale", 0, 100},
            {"anchor_weight", OptionType::number, 1.0, "The weight of the anchor's loss", 0}};
  }

  ObjectiveTraits traits(const Options& options) const override {
    ObjectiveTraits traits{.needs_base = true};
    for (const char* name : {"positive", "negative", "target", "anchor"}) {
      if (const auto* text = options.find<std::string>(name)) traits.prompts[name] = *text;
    }
    traits.evaluations = std::ssize(traits.prompts);
    return traits;
  }

  std::string obstacle(const Model& /*model*/, const Options& options) const override {
    const auto* positive = options.find<std::string>("positive");
    const auto* negative = options.find<std::string>("negative");
    const bool has_ends = positive != nullptr && negative != nullptr && *positive != *negative;
    return has_ends ? "" : "it needs two prompts that differ. Set objective.positive and objective.negative";
  }

  std::map<std::string, Value> for_checks() const override {
    return {{"positive", "a smile"}, {"negative", "a frown"}, {"target", "a cat"}, {"anchor", "two old trees"}};
  }

  std::map<std::string, double> draw(const Model& model, double position, uint64_t /*seed*/,
                                     const Options& /*options*/) const override {
    return numbers_of(model.noise_level(position));
  }

  // One forward has the target at both strengths, and then the anchor at both.
  Tensor loss(ObjectivePass& pass, const Options& options) const override {
    const Level level(pass.batch());
    const Tensor noisy = level.noised(pass.batch().at("latents"), pass.batch().at("noise"));
    const auto base = [&](const char* prompt) {
      return pass.evaluate(noisy, level.time, pass.conditioning_with(prompt), 0);
    };
    const Tensor neutral = base("target");
    const Tensor positive = base("positive");
    const Tensor direction = options.get<double>("scale") * (positive - base("negative"));
    Tensors targets{distributed_like(neutral + direction, neutral), distributed_like(neutral - direction, neutral)};
    std::vector prompts(2, pass.conditioning_with("target"));
    std::vector<double> strengths{1, -1};
    const bool anchored = options.find<std::string>("anchor") != nullptr;
    if (anchored) {
      targets.resize(4, base("anchor"));
      prompts.resize(4, pass.conditioning_with("anchor"));
      strengths.insert(strengths.end(), {1, -1});
    }

    const int64_t copies = std::ssize(targets);
    const Tensor prediction =
        pass.predict(noisy.repeat({copies, 1, 1, 1}), level.time.repeat({copies, 1, 1, 1}), joined(prompts), strengths);
    const Tensor losses = masked_mean((prediction.unflatten(0, {copies, -1}) - at::stack(targets)).square(), pass);
    // ai-toolkit's three terms are two that are equal, and the anchor's.
    const Tensor moved = 2 * losses.slice(0, 0, 2).mean(0);
    return (anchored ? moved + options.get<double>("anchor_weight") * losses.slice(0, 2).mean(0) : moved) / 3;
  }
};

}  // namespace

std::unique_ptr<Objective> slider() { return std::make_unique<Slider>(); }

}  // namespace objectives
