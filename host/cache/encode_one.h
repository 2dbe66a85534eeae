#pragma once

#include <gesso/image_inputs.h>

#include "data/pixels.h"

/// From one image or text to what the cache holds for it. The encoder must be loaded.
namespace gesso {

/// "mean" and "deviation" and, with a mask for the loss, "mask" at their size.
TensorMap encode_target(const Model& model, const Pixels& pixels, at::Device device, int64_t tile);

/// "mean", "deviation" and, for inpainting, "mask" in pixels. Or "pixels" as bytes, which needs no encoder.
TensorMap encode_input(const Model& model, const InputImage& input, const Pixels& pixels, at::Device device,
                       int64_t tile);

std::vector<Extent> extents_of(const std::vector<Size>& sizes);

/// Whether the encoder reads the text's images too.
bool is_seen(const Text& text, const TextEncoder& encoder);

Tokens tokenize_text(const TextEncoder& encoder, const Text& text);

TensorMap encode_text(const TextEncoder& encoder, const Text& text, const Tokens& tokens, at::Device device);

}  // namespace gesso
