// The usual loss: the error of the denoiser's answer for a noised latent.

#include "objectives.h"

namespace objectives {
namespace {

/// Hang et al. (2023) weigh the error in the clean latent by min(SNR, gamma). This is that weight for the error in
/// whatever the model predicts.
double min_snr_weight(const NoiseLevel& level, double gamma) {
  const double gain = level.target_signal * level.noise - level.target_noise * level.signal;
  if (gamma == 0 || gain == 0) return 1;
  return std::min(level.signal * level.signal, gamma * level.noise * level.noise) / (gain * gain);
}

double huber_threshold(const Options& options, const NoiseLevel& level, double position) {
  const auto c = options.get<double>("huber_c");
  const auto& schedule = options.get<std::string>("huber_schedule");
  if (schedule == "exponential") return std::pow(c, position);
  return schedule == "snr" ? std::lerp(c, 1, std::pow(level.signal / (level.signal + level.noise), 2)) : c;
}

/// The last two are the smooth forms that sd-scripts has under these names.
Tensor error_cost(const Tensor& error, const std::string& loss, const Tensor& c) {
  if (loss == "l2") return error.square();
  if (loss == "l1") return error.abs();
  const Tensor smooth = 2 * error.square() / ((error.square() + c.square()).sqrt() + c);
  return loss == "huber" ? c * smooth : smooth;
}

class Denoising final : public Objective {
 public:
  std::string summary() const override { return "The error of the denoiser's prediction for a noised image"; }

  std::vector<Option> options() const override {
    return {{.name = "loss",
             .fallback = "l2",
             .help = "l2 is the mean squared error (MSE). The last two are l2 for small errors and l1 for large ones",
             .words = {"l2", "l1", "huber", "smooth_l1"}},
            {"huber_c", OptionType::number, 0.1, "Where those two turn from l2 to l1", 1e-6, 100},
            {.name = "huber_schedule",
             .fallback = "constant",
             .help = "The last two start at 1 for clean images, and reach huber_c for noise",
             .words = {"constant", "snr", "exponential"}},
            {"min_snr", OptionType::number, 0.0, "The gamma of min-SNR weighting, such as 5; 0 turns it off", 0}};
  }

  std::map<std::string, double> draw(const Model& model, double position, uint64_t /*seed*/,
                                     const Options& options) const override {
    const NoiseLevel level = model.noise_level(position);
    std::map<std::string, double> numbers = numbers_of(level);
    numbers["snr_weight"] = min_snr_weight(level, options.get<double>("min_snr"));
    numbers["huber_c"] = huber_threshold(options, level, position);
    return numbers;
  }

  Tensor loss(ObjectivePass& pass, const Options& options) const override {
    const auto of = [&](const char* name) { return pass.batch().at(name); };
    const Level level(pass.batch());
    const Tensor noisy = level.noised(of("latents"), of("noise"));
    const Tensor target = level.target(of("latents"), of("noise"));
    const Tensor error = pass.predict(noisy, level.time, pass.conditioning()) - target;
    const Tensor costs = error_cost(error, options.get<std::string>("loss"), of("huber_c"));
    return (costs * (of("mask") * of("snr_weight"))).mean({1, 2, 3});
  }

  Options for_validation(const Options& options) const override {
    Options plain = options;
    plain.set("loss", "l2");
    plain.set("min_snr", 0.0);
    return plain;
  }
};

}  // namespace

std::unique_ptr<Objective> denoising() { return std::make_unique<Denoising>(); }

}  // namespace objectives
