#pragma once

#include <gesso/model_files.h>
#include <gesso/parts/guidance.h>

namespace gesso::parts {

/// A handle, for any thread, to DDPM's noise process with its whole-numbered timesteps, from a scheduler's config. The
/// denoiser predicts the noise or v, with or without zero terminal SNR.
class Ddpm {
 public:
  explicit Ddpm(const ConfigFile& scheduler);

  bool predicts_v() const;
  bool zero_terminal_snr() const;
  NoiseLevel level(double position) const;

  /// "euler", "euler_a", "dpmpp_2m" (DPM-Solver++), "ddim", "pndm" and "lcm", with the config's own first.
  std::vector<std::string> samplers() const;
  Tensor sample(const Tensor& noise, const SampleRequest& request, const Denoiser& denoiser) const;

 private:
  struct Process;
  std::shared_ptr<const Process> process_;
};

}  // namespace gesso::parts
