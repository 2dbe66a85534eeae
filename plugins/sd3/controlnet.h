#pragma once

#include <gesso/side_networks.h>

#include "transformer.h"

namespace sd3 {

/// diffusers' SD3ControlNetModel: a shallow MMDiT that also sees the control image.
///
/// Unless its config's `force_zeros_for_pooled_projection` is false, diffusers' pipeline gives it zeros for the pooled
/// text, and control latents that lack the VAE's shift. ComfyUI gives it the same latents but the real pooled text. So
/// in a new one the matrix that reads the pooled text is zeros, and it stays so because its input is.
class ControlNet {
 public:
  /// The VAE must be open.
  ControlNet(const gesso::SideRequest& request, const Sizes& denoiser, gesso::ModelFiles& files,
             gesso::Networks& networks);

  /// Also true of the variants that the constructor refuses.
  static bool is_in(const gesso::StoredTensors& tensors);
  static gesso::SideNetworks::Start start(const std::string& tensor);

  /// The denoiser's residuals. `control` is like the inputs' latents.
  gesso::Tensors operator()(Inputs inputs, Tensor control) const;

 private:
  ControlNet(const gesso::Scope& scope, const Sizes& sizes, const gesso::ModelFiles& files, double scale);

  Transformer transformer_;
  gesso::Conv2d control_in_;
  std::vector<gesso::Linear> out_;
  bool zeroes_pooled_;
  double latent_shift_;  ///< what the VAE takes from a latent, in the denoiser's scale
  double scale_;
};

}  // namespace sd3
