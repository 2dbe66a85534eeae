#pragma once

#include "cache/encoder_cache.h"
#include "step/batch.h"

namespace gesso {

/// One pass, on the host. Each image's latent, noise and timestep depend only on the seed and its position in the
/// run, so they are the same on any device and in any batch.
Batch draw_batch(const Plan& plan, const Model& model, const EncoderCache& encoded, const Draws& pass);

/// This rank's term of the mean l2 loss on the held-out images. Each is tried at a few evenly spread timesteps, with
/// noise that is the same at every step and for every seed. Nothing if a stop is requested meanwhile.
std::optional<double> validation_loss(const Plan& plan, const Model& model, const EncoderCache& encoded);

}  // namespace gesso
