#pragma once

#include <gesso/model.h>

#include "config/config.h"
#include "data/data_plan.h"

namespace gesso {

SampleJob settle(const Prompt& prompt, const ModelInfo& info, int64_t resolution);

/// Runs the sampler, for which the denoiser must be loaded. `text` gives the encoders' output for a text. The noise is
/// that of torch.Generator("cpu").manual_seed(seed).
Tensor sample_latents(const Model& model, const SampleJob& job,
                      const std::function<TensorMap(const std::string&)>& text, at::Device device,
                      const std::function<void()>& step_done);

}  // namespace gesso
