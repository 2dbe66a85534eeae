#pragma once

#include <gesso/family.h>

namespace anima {

/// Qwen3, and after it the conditioner that ComfyUI calls the LLM adapter. Both are frozen. It is `Unpadded`, and gives
/// text_encoder.hidden, with a row for each of T5's tokens and then zeros, to which the denoiser attends too.
std::unique_ptr<gesso::TextEncoder> text_encoder(gesso::ModelFiles& files, const gesso::Options& options,
                                                 gesso::Networks& networks);

}  // namespace anima
