#include <gesso/error.h>
#include <gesso/log.h>
#include <gesso/parts/ddpm.h>

#include <cmath>
#include <numeric>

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

/// By their classes in diffusers.
const std::vector<std::pair<std::string, std::string>> sampler_names{{"EulerDiscreteScheduler", "euler"},
                                                                     {"EulerAncestralDiscreteScheduler", "euler_a"},
                                                                     {"DPMSolverMultistepScheduler", "dpmpp_2m"},
                                                                     {"DDIMScheduler", "ddim"},
                                                                     {"PNDMScheduler", "pndm"},
                                                                     {"LCMScheduler", "lcm"}};

/// Adams and Bashforth's extrapolation from up to four outputs, of which the newest is last.
Tensor extrapolated(const Tensors& outputs) {
  static const std::vector<std::vector<double>> weights{{1}, {-1, 3}, {5, -16, 23}, {-9, 37, -59, 55}};
  const std::vector<double>& own = weights.at(outputs.size() - 1);
  Tensor sum = at::zeros_like(outputs[0]);
  for (size_t i = 0; i < own.size(); ++i) sum.add_(outputs[i], own[i] / std::reduce(own.begin(), own.end()));
  return sum;
}

Tensor output_at(const Denoiser& denoiser, const Tensor& x, int64_t time) {
  return denoiser(x, at::full({x.size(0)}, time, x.options()));
}

struct Step {
  double time = 0, sigma = 0;
};

}  // namespace

struct Ddpm::Process {
  std::string scheduler;
  std::string spacing;  ///< empty for each sampler's own
  int64_t offset;
  bool predicts_v, zero_terminal_snr, karras;
  std::optional<bool> ends_clean;  ///< whether DDIM and PNDM end without noise, and not at timestep 0
  int64_t distilled_steps;         ///< of the solver that a consistency model learned from
  double time_scaling;             ///< of its boundary condition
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
  double spaced_time(int64_t step, int64_t steps, bool multistep, bool leads = false) const {
    const auto total = std::ssize(shares);
    const auto share = [](int64_t part, int64_t whole) {
      return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(1, whole));
    };
    if (spacing == "trailing") return std::nearbyint(share(total * (steps - step), steps)) - 1;
    const int64_t points = multistep ? steps + 1 : steps;
    if (spacing == "leading" || (spacing.empty() && leads))
      return static_cast<double>((points - 1 - step) * static_cast<int64_t>(total / points) + offset);
    const double time = share((total - 1) * (points - 1 - step), points - 1);
    return multistep ? std::nearbyint(time) : time;
  }

  /// With a last entry at sigma 0.
  std::vector<Step> steps(int64_t count, const std::string& sampler) const {
    const bool multistep = sampler == "dpmpp_2m";
    std::vector<Step> all;
    for (int64_t step = 0; step < count; ++step) {
      const double time = spaced_time(step, count, multistep);
      all.push_back({.time = time, .sigma = sigma_between(time)});
    }
    if (karras && sampler != "euler_a") {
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

  /// DDIM's step between two timesteps, for an `x` of unit variance.
  Tensor moved(const Tensor& x, const Tensor& output, int64_t from, int64_t to, bool to_clean) const {
    const auto share = [&](int64_t time) { return shares[std::clamp<int64_t>(time, 0, std::ssize(shares) - 1)]; };
    const double signal = std::sqrt(predicts_v ? share(from) : std::max(share(from), 0x1p-24));
    const double noise = std::sqrt(1 - share(from));
    const Tensor clean = predicts_v ? signal * x - noise * output : (x - noise * output) / signal;
    const double next = to < 0 && to_clean ? 1 : share(to);
    return std::sqrt(next) * clean + std::sqrt(1 - next) * (predicts_v ? signal * output + noise * x : output);
  }

  /// DDIM; or PNDM, which extrapolates from its last outputs, and has none for its first step, so takes that twice.
  Tensor stride(Tensor x, const SampleRequest& request, const Denoiser& denoiser) const {
    const bool pndm = request.sampler == "pndm";
    const bool to_clean = ends_clean.value_or(!pndm);
    const int64_t length = std::ssize(shares) / request.steps;
    if (length == 0) fail(request.sampler, " takes at most ", shares.size(), " steps. Lower sample.steps.");
    const auto time_at = [&](int64_t step) {
      return std::llrint(spaced_time(step, request.steps, false, /*leads=*/true));
    };
    Tensors outputs;
    for (int64_t step = 0; step < request.steps; ++step, request.step_done()) {
      const int64_t time = time_at(step);
      if (std::ssize(outputs) == (pndm ? 4 : 1)) outputs.erase(outputs.begin());
      outputs.push_back(output_at(denoiser, x, time));
      const Tensor next = moved(x, extrapolated(outputs), time, time - length, to_clean);
      const bool again = pndm && step == 0 && request.steps > 1;
      x = again ? moved(x, (outputs[0] + output_at(denoiser, next, time_at(1))) / 2, time_at(1) + length, time_at(1),
                        to_clean)
                : next;
    }
    return x;
  }

  /// A consistency model goes to the clean latent in each step, and fresh noise brings that to the next timestep.
  Tensor leap(Tensor x, const SampleRequest& request, const Denoiser& denoiser) const {
    constexpr double data_deviation = 0.5;
    const int64_t most = std::min<int64_t>(distilled_steps, std::ssize(shares));
    if (request.steps > most) fail("lcm takes at most ", most, " steps, and is made for 4 to 8. Lower sample.steps.");
    const double spread = static_cast<double>(most) / static_cast<double>(request.steps);
    for (int64_t step = 0; step < request.steps; ++step, request.step_done()) {
      const auto skipped = static_cast<int64_t>(static_cast<double>(step) * spread);
      const int64_t time = (most - skipped) * (std::ssize(shares) / most) - 1;
      if (step > 0) x = std::sqrt(shares[time]) * x + std::sqrt(1 - shares[time]) * request.noise(x.sizes().vec());
      const Tensor clean = moved(x, output_at(denoiser, x, time), time, -1, /*to_clean=*/true);
      const double scaled = time_scaling * static_cast<double>(time);
      const double length = std::hypot(scaled, data_deviation);
      x = std::pow(data_deviation / length, 2) * x + (scaled / length) * clean;
    }
    return x;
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
  const char* const ending = "set_alpha_to_one";
  process_ = std::make_shared<const Process>(
      Process{.scheduler = name,
              .spacing = scheduler.text("timestep_spacing", ""),
              .offset = scheduler.integer("steps_offset", 0),
              .predicts_v = prediction == "v_prediction",
              .zero_terminal_snr = zero_terminal_snr,
              .karras = scheduler.flag("use_karras_sigmas", false),
              .ends_clean = scheduler.has(ending) ? std::optional(scheduler.flag(ending, false)) : std::nullopt,
              .distilled_steps = scheduler.size("original_inference_steps", 50),
              .time_scaling = scheduler.number("timestep_scaling", 10),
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
  std::vector<std::string> names;
  for (const auto& [scheduler, name] : sampler_names)
    names.insert(scheduler == process_->scheduler ? names.begin() : names.end(), name);
  if (std::ranges::count(sampler_names, process_->scheduler, &std::pair<std::string, std::string>::first) == 0) {
    log::warn(
        concat("The model's sampler is ", process_->scheduler, ", which Gesso lacks. Samples use euler by default."));
  }
  return names;
}

// x is the latent plus sigma times the noise. Each step moves it towards the denoiser's estimate of the latent, which
// DPM-Solver++ first extrapolates from the step before. The ancestral sampler goes further, and adds fresh noise.
Tensor Ddpm::sample(const Tensor& noise, const SampleRequest& request, const Denoiser& denoiser) const {
  if (request.sampler == "ddim" || request.sampler == "pndm") return process_->stride(noise, request, denoiser);
  if (request.sampler == "lcm") return process_->leap(noise, request, denoiser);
  const bool multistep = request.sampler == "dpmpp_2m";
  const bool ancestral = request.sampler == "euler_a";
  const std::vector<Step> steps = process_->steps(request.steps, request.sampler);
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
    const double reached = ancestral ? next * next / sigma : next;
    x = (reached / sigma) * x + (1 - reached / sigma) * target;
    if (ancestral) x = x + std::sqrt(std::max(0.0, next * next - reached * reached)) * request.noise(x.sizes().vec());
    previous = clean;
    request.step_done();
  }
  return x;
}

}  // namespace gesso::parts
