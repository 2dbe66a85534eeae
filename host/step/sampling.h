#pragma once

#include "cache/encoder_cache.h"
#include "config/config.h"

namespace gesso {

/// It reads the prompt's images, to check them.
SampleJob settle(const Prompt& prompt, const OpenedModel& opened, int64_t resolution);

/// For a PNG: the prompt and the settings.
Json sample_metadata(const SampleJob& job, const ModelInfo& info, const fs::path& model);

/// What a PNG calls a model, or a file that was used with it: its name, without its folder.
std::string public_name(const fs::path& file);

/// Runs the sampler, for which the denoiser must be loaded. The noise is that of
/// torch.Generator("cpu").manual_seed(seed).
Tensor sample_latents(const Model& model, const SampleJob& job, const PromptSource& source, at::Device device,
                      const std::function<void()>& step_done);

}  // namespace gesso
