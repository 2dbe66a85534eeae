#include <gesso/error.h>
#include <gesso/log.h>
#include <gesso/parts/ddpm.h>

#include <cmath>

namespace gesso::parts {
namespace {

/// The share of the signal's variance that is left at each timestep. It is computed in fp32, as in diffusers.
std::vector<double> signal_shares(const ConfigFile& config, bool zero_terminal_snr) {
  const std::string schedule = config.text("beta_schedule", "linear");
  if (schedule != "linear" && schedule != "scaled_linear") config.reject("beta_schedule", "linear or scaled_linear");
  if (config.has("trained_betas")) config.reject("trained_betas", "null");
  const double power = schedule == "linear" ? 1 : 2;
  const Tensor betas =
      at::linspace(std::pow(config.number("beta_start", 1e-4), 1 / power),
                   std::pow(config.number("beta_end", 0.02), 1 / power), config.size("num_train_timesteps", 1000))
          .pow(power);
  Tensor shares = (1 - betas).cumprod(0);
  if (zero_terminal_snr) {
    const Tensor signal = shares.sqrt();
    shares = ((signal - signal[-1]) * (signal[0] / (signal[0] - signal[-1]))).square();
  }
  shares = shares.to(at::kDouble);
  return {shares.const_data_ptr<double>(), shares.const_data_ptr<double>() + shares.numel()};
}

struct Step {
  double time = 0, sigma = 0;
};

}  // namespace

struct Ddpm::Process {
  std::string scheduler, spacing;
  int64_t offset;
  bool predicts_v, zero_terminal_snr, karras;
  std::vector<double> shares;

  /// Noise over signal. Where no signal is left, diffusers samples with the smallest fp16 number in its place.
  double sigma(size_t time) const {
    const double share = shares[time] > 0 ? shares[time] : 0x1p-24;
    return std::sqrt((1 - share) / share);
  }

  double sigma_between(double time) const {
    const size_t below = std::min(static_cast<size_t>(time), shares.size() - 1);
    return std::lerp(sigma(below), sigma(std::min(below + 1, shares.size() - 1)), time - std::floor(time));
  }

  double time_of(double wanted) const {
    size_t below = 0;
    while (below + 2 < shares.size() && sigma(below + 1) <= wanted) ++below;
    return static_cast<double>(below) +
           std::clamp(std::log(wanted / sigma(below)) / std::log(sigma(below + 1) / sigma(below)), 0.0, 1.0);
  }

  /// diffusers spaces the steps of its two samplers differently: DPM-Solver++ makes one more and drops the last.
  double spaced_time(int64_t step, int64_t steps, bool multistep) const {
    const auto total = std::ssize(shares);
    const auto share = [](int64_t part, int64_t whole) {
      return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(1, whole));
    };
    if (spacing == "trailing") return std::nearbyint(share(total * (steps - step), steps)) - 1;
    const int64_t points = multistep ? steps + 1 : steps;
    if (spacing == "leading")
      return static_cast<double>((points - 1 - step) * static_cast<int64_t>(total / points) + offset);
    const double time = share((total - 1) * (points - 1 - step), points - 1);
    return multistep ? std::nearbyint(time) : time;
  }

  /// With a last entry at sigma 0.
  std::vector<Step> steps(int64_t count, bool multistep) const {
    std::vector<Step> all;
    for (int64_t step = 0; step < count; ++step) {
      const double time = spaced_time(step, count, multistep);
      all.push_back({.time = time, .sigma = sigma_between(time)});
    }
    if (karras) {
      constexpr double rho = 7;
      const double highest = std::pow(multistep ? sigma(shares.size() - 1) : all.front().sigma, 1 / rho);
      const double lowest = std::pow(multistep ? sigma(0) : all.back().sigma, 1 / rho);
      for (int64_t step = 0; step < count; ++step) {
        const double done = static_cast<double>(step) / std::max(1.0, static_cast<double>(count - 1));
        const double level = std::pow(std::lerp(highest, lowest, done), rho);
        all[step] = {.time = multistep ? std::nearbyint(time_of(level)) : time_of(level), .sigma = level};
      }
    }
    all.emplace_back();
    return all;
  }
};

Ddpm::Ddpm(const ConfigFile& scheduler) {
  const std::string prediction = scheduler.text("prediction_type", "epsilon");
  if (prediction != "epsilon" && prediction != "v_prediction")
    scheduler.reject("prediction_type", "epsilon or v_prediction");
  const std::string name = scheduler.text("_class_name", "EulerDiscreteScheduler");
  if (name.starts_with("EDM"))
    scheduler.reject("_class_name", "a scheduler with DDPM's timesteps (EDM models are not supported)");
  const bool zero_terminal_snr = scheduler.flag("rescale_betas_zero_snr", false);
  process_ = std::make_shared<const Process>(Process{.scheduler = name,
                                                     .spacing = scheduler.text("timestep_spacing", "linspace"),
                                                     .offset = scheduler.integer("steps_offset", 0),
                                                     .predicts_v = prediction == "v_prediction",
                                                     .zero_terminal_snr = zero_terminal_snr,
                                                     .karras = scheduler.flag("use_karras_sigmas", false),
                                                     .shares = signal_shares(scheduler, zero_terminal_snr)});
}

bool Ddpm::predicts_v() const { return process_->predicts_v; }

bool Ddpm::zero_terminal_snr() const { return process_->zero_terminal_snr; }

NoiseLevel Ddpm::level(double position) const {
  const std::vector<double>& shares = process_->shares;
  const size_t time = std::min(static_cast<size_t>(position * static_cast<double>(shares.size())), shares.size() - 1);
  NoiseLevel level{
      .time = static_cast<double>(time), .signal = std::sqrt(shares[time]), .noise = std::sqrt(1 - shares[time])};
  if (predicts_v()) {
    level.target_signal = -level.noise;
    level.target_noise = level.signal;
  }
  return level;
}

std::vector<std::string> Ddpm::samplers() const {
  if (process_->scheduler == "DPMSolverMultistepScheduler") return {"dpmpp_2m", "euler"};
  if (process_->scheduler != "EulerDiscreteScheduler") {
    log::warn(
        concat("The model's sampler is ", process_->scheduler, ", which Gesso lacks. Samples use euler by default."));
  }
  return {"euler", "dpmpp_2m"};
}

// x is the latent plus sigma times the noise. Each step moves it towards the denoiser's estimate of the latent, which
// DPM-Solver++ first extrapolates from the step before.
Tensor Ddpm::sample(const Tensor& noise, const SampleRequest& request, const Denoiser& denoiser) const {
  const bool multistep = request.sampler == "dpmpp_2m";
  const std::vector<Step> steps = process_->steps(request.steps, multistep);
  Tensor x = noise * (multistep || process_->spacing == "leading" ? std::hypot(steps[0].sigma, 1) : steps[0].sigma);
  Tensor previous;
  for (size_t i = 0; i + 1 < steps.size(); ++i) {
    const double sigma = steps[i].sigma;
    const double next = steps[i + 1].sigma;
    const double length = std::hypot(sigma, 1);
    const Tensor output = denoiser(x / length, at::full({x.size(0)}, steps[i].time, x.options()));
    const Tensor clean = predicts_v() ? x / (length * length) - output * (sigma / length) : x - sigma * output;
    Tensor target = clean;
    if (multistep && i > 0 && next > 0 && steps[i - 1].sigma > sigma) {
      target = clean + (clean - previous) * (0.5 * std::log(sigma / next) / std::log(steps[i - 1].sigma / sigma));
    }
    x = (next / sigma) * x + (1 - next / sigma) * target;
    previous = clean;
    request.step_done();
  }
  return x;
}

}  // namespace gesso::parts
