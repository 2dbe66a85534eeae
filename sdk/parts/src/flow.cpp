#include <gesso/parts/flow.h>

#include <cmath>

namespace gesso::parts {

NoiseLevel flow_level(double sigma) {
  return {.time = sigma, .signal = 1 - sigma, .noise = sigma, .target_signal = -1, .target_noise = 1};
}

std::function<double(int64_t)> flow_shift(const ConfigFile& scheduler) {
  const std::string euler = "FlowMatchEulerDiscreteScheduler";
  if (scheduler.text("_class_name", euler) != euler) scheduler.reject("_class_name", euler);
  for (const char* key :
       {"use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "invert_sigmas", "stochastic_sampling"}) {
    if (scheduler.flag(key, false)) scheduler.reject(key, "false");
  }
  if (scheduler.number("shift_terminal", 0) != 0) scheduler.reject("shift_terminal", "null");
  if (!scheduler.flag("use_dynamic_shifting", false)) {
    return [shift = scheduler.number("shift", 1)](int64_t) { return shift; };
  }
  if (scheduler.text("time_shift_type", "exponential") != "exponential")
    scheduler.reject("time_shift_type", "exponential");

  const double base_tokens = scheduler.number("base_image_seq_len", 256);
  const double base = scheduler.number("base_shift", 0.5);
  const double slope =
      (scheduler.number("max_shift", 1.15) - base) / (scheduler.number("max_image_seq_len", 4096) - base_tokens);
  return [=](int64_t tokens) { return std::exp(base + slope * (static_cast<double>(tokens) - base_tokens)); };
}

Tensor flow_euler(Tensor noise, double shift, double lowest, const SampleRequest& request, const Denoiser& velocity) {
  return flow_euler(std::move(noise), shift, lowest, 0, request, velocity);
}

Tensor flow_euler(Tensor noise, double shift, double lowest, double terminal, const SampleRequest& request,
                  const Denoiser& velocity) {
  const auto shifted = [&](double even) { return shift * even / (1 + (shift - 1) * even); };
  const auto sigma = [&](int64_t step) {
    if (step == request.steps) return 0.0;
    const double own = shifted(
        std::lerp(1, lowest, static_cast<double>(step) / std::max(1.0, static_cast<double>(request.steps - 1))));
    return terminal > 0 && step > 0 ? 1 - (1 - own) * (1 - terminal) / (1 - shifted(lowest)) : own;
  };
  Tensor x = std::move(noise);
  for (int64_t step = 0; step < request.steps; ++step) {
    x = x + (sigma(step + 1) - sigma(step)) * velocity(x, at::full({x.size(0)}, sigma(step), x.options()));
    request.step_done();
  }
  return x;
}

}  // namespace gesso::parts
