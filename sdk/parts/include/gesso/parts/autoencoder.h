#pragma once

#include <gesso/family.h>

namespace gesso::parts {

/// diffusers' AutoencoderKL. Latents are in the denoiser's scale: the config's shift and scaling are applied.
class Autoencoder {
 public:
  /// Adds two networks, the encoder and the decoder, for the weights in `folder`.
  Autoencoder(const ModelFiles& files, const std::string& folder, Networks& networks);

  int64_t channels() const;
  /// How many pixels a latent spans, each way.
  int64_t reduction() const;

  Posterior encode(const Tensor& pixels) const;
  Tensor decode(const Tensor& latents) const;

 private:
  struct Layers;
  std::shared_ptr<const Layers> layers_;
};

}  // namespace gesso::parts
