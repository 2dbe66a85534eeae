#pragma once

#include <gesso/family.h>

namespace gesso::parts {

/// A family's VAE, which is in the folder "vae", or in the file that `model.vae` names.
struct VaePart {
  double scaling = 1, shift = 0;  ///< for files without a config
  /// FLUX.2's way: the distribution's mean, with 2x2 patches folded into channels, normalised by stored statistics.
  bool folds = false;
  std::optional<std::string> single_file_prefix;
};

/// A handle to diffusers' AutoencoderKL. Latents are in the denoiser's scale.
class Autoencoder {
 public:
  /// Adds two networks, the encoder and the decoder.
  Autoencoder(const VaePart& part, ModelFiles& files, const Options& options, Networks& networks);

  /// Qwen-Image's, a VAE for video whose one frame is run in 2D. Since SDK 1.1.
  static Autoencoder of_qwen_image(ModelFiles& files, const Options& options, Networks& networks);

  int64_t channels() const;
  /// How many pixels a latent spans, each way.
  int64_t reduction() const;
  Shape latent_shape(const SampleRequest& request) const;

  Posterior encode(const Tensor& pixels) const;
  Tensor decode(const Tensor& latents) const;

 private:
  struct Layers;
  explicit Autoencoder(std::shared_ptr<const Layers> layers) : layers_(std::move(layers)) {}

  std::shared_ptr<const Layers> layers_;
};

/// [B, C, H, W] to [B, 4 * C, H / 2, W / 2], ordered by channel, then row, then column; and back.
Tensor fold_patches(const Tensor& x);
Tensor unfold_patches(const Tensor& x);

/// Folded patches ordered by row, then column, then channel; and back. Since SDK 1.1.
Tensor with_channels_last(const Tensor& x);
Tensor with_channels_first(const Tensor& x);

}  // namespace gesso::parts
