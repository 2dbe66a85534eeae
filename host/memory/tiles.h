#pragma once

#include <gesso/model.h>

/// The VAE on overlapping tiles of `side` pixels, blended where they meet. Its norms and its attention see only a tile,
/// so the result differs a little from the whole image's. A side of 0, or one that holds the image, is no tiling.
namespace gesso {

Posterior encode_in_tiles(const Model& model, const Tensor& pixels, int64_t side);
Tensor decode_in_tiles(const Model& model, const Tensor& latents, int64_t width, int64_t side);

}  // namespace gesso
