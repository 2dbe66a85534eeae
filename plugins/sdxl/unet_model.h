#pragma once

#include <gesso/parts/autoencoder.h>
#include <gesso/parts/ddpm.h>

#include "unet.h"

/// What SD 1.5 and SDXL share: all but their text encoders.
namespace sdxl {

std::unique_ptr<gesso::Family> sd15_family();
std::unique_ptr<gesso::Family> sdxl_family();

/// A chunk holds 75 tokens of text, and 77 with its start and end. People ask for either number.
int64_t chunk_count(const gesso::Options& options);

class UnetModel : public gesso::Model {
 public:
  const void* extension(std::string_view name) const final;
  std::vector<const gesso::TextEncoder*> text_encoders() const final;
  gesso::Posterior encode(const Tensor& pixels) const final { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const final { return vae_.decode(latents); }
  gesso::NoiseLevel noise_level(double position) const final { return process_.level(position); }
  double shift(int64_t /*width*/, int64_t /*height*/) const final { return 1; }
  Tensor sample(const gesso::SampleRequest& request) const override;

 protected:
  using Encoders = std::vector<std::unique_ptr<gesso::TextEncoder>>;

  UnetModel(Generation generation, Encoders encoders, gesso::ModelFiles& files, const gesso::Options& options,
            gesso::Networks& networks);

  /// With what the two share filled in, and the prediction type after the name.
  gesso::ModelInfo completed(gesso::ModelInfo info) const;
  const Sizes& sizes() const { return sizes_; }
  const Unet& unet() const { return unet_; }

 private:
  Encoders encoders_;
  Sizes sizes_;
  std::string prediction_origin_;
  gesso::parts::Ddpm process_;
  gesso::parts::Autoencoder vae_;
  Unet unet_;
};

class UnetFamily : public gesso::Family {
 public:
  std::vector<std::string> wrap_classes() const final { return {transformer_block_class, resnet_class}; }
  std::vector<gesso::Exclusion> exclusions() const final { return {}; }

 protected:
  /// Those of the VAE, CLIP-L and the prediction type, with `own` before the last.
  static std::vector<gesso::Option> options_with(const gesso::Option& own);
};

}  // namespace sdxl
