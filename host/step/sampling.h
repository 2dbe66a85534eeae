#pragma once

#include "cache/encoder_cache.h"
#include "config/config.h"

namespace gesso {

/// It reads the prompt's images, to check them.
SampleJob settle(const Prompt& prompt, const OpenedModel& opened, int64_t resolution);

/// Runs the sampler, for which the denoiser must be loaded. The noise is that of
/// torch.Generator("cpu").manual_seed(seed).
Tensor sample_latents(const Model& model, const SampleJob& job, const PromptSource& source, at::Device device,
                      const std::function<void()>& step_done);

}  // namespace gesso
