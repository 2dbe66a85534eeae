#pragma once

#include "cache/encoder_cache.h"

/// What the host adds to the text encoders' outputs, in training and in samples.
namespace gesso {

/// For one image.
Conditioning conditioning_for(TensorMap text, double guidance, Size original, const Framing& framing);

/// The entries for `ImageInputs`, of one image.
TensorMap image_entries(const std::vector<InputImage>& inputs, const PromptSource& source);

/// Whether an entry comes from the text.
bool is_of_text(const std::string& name);

/// An entry [B] that multiplies the encoders' outputs: 0 stands for no text at all.
inline const std::string text_weight = "text_weight";

/// Replaces the ids for each encoder that is being trained by its outputs, and applies any `text_weight`.
Conditioning run_text_encoders(const Model& model, Conditioning conditioning);

}  // namespace gesso
