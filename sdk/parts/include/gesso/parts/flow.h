#pragma once

#include <gesso/model_files.h>
#include <gesso/parts/guidance.h>

/// Rectified flow: the input is (1 - sigma) * latent + sigma * noise, and the denoiser predicts noise - latent.
namespace gesso::parts {

/// Its time is sigma.
NoiseLevel flow_level(double sigma);

/// The shift that a FlowMatchEulerDiscreteScheduler's config gives, as a function of an image's number of tokens.
std::function<double(int64_t)> flow_shift(const ConfigFile& scheduler);

/// Euler steps from `noise`, on sigmas that fall evenly from 1 to `lowest` before the shift.
Tensor flow_euler(Tensor noise, double shift, double lowest, const SampleRequest& request, const Denoiser& velocity);

/// The same, where a `terminal` above 0 stretches the shifted sigmas so that it is the last. Since SDK 1.1.
Tensor flow_euler(Tensor noise, double shift, double lowest, double terminal, const SampleRequest& request,
                  const Denoiser& velocity);

}  // namespace gesso::parts
