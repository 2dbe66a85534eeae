#pragma once

#include <gesso/parts/text_encoders.h>

#include "files.h"

namespace qwen_image {

/// The pipelines give the VAE each reference with the area of a square of this side.
inline constexpr int64_t reference_side = 1024;
/// So that an image's number in the prompt is one token.
inline constexpr int64_t most_references = 9;

/// Qwen2.5-VL with its vision tower. It is `Unpadded` and `SeesImages`, and gives text_encoder.hidden [B, T, D]. Of
/// `part`, the length, the tokenizer and the template's end count.
std::unique_ptr<gesso::TextEncoder> edit_encoder(Edit edit, const gesso::parts::QwenPart& part,
                                                 gesso::ModelFiles& files, const gesso::Options& options,
                                                 gesso::Networks& networks);

}  // namespace qwen_image
