#pragma once

#include <gesso/parts/autoencoder.h>
#include <gesso/parts/ddpm.h>

#include "side_network.h"
#include "task.h"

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
  Tensor predict(const Tensor& noisy, const Tensor& time, const gesso::Conditioning& given) const final;
  Tensor sample(const gesso::SampleRequest& request) const override;

 protected:
  using Encoders = std::vector<std::unique_ptr<gesso::TextEncoder>>;

  UnetModel(Generation generation, Encoders encoders, gesso::ModelFiles& files, const gesso::Options& options,
            gesso::Networks& networks, const gesso::SideRequest* side);

  virtual Context context(const Tensor& time, const gesso::Conditioning& given) const = 0;

  /// With what the two share filled in, and the task and the prediction type after the name.
  gesso::ModelInfo completed(gesso::ModelInfo info) const;
  const Sizes& sizes() const { return input_.sizes(); }

 private:
  Encoders encoders_;
  std::string prediction_origin_;
  gesso::parts::Ddpm process_;
  gesso::parts::Autoencoder vae_;
  TaskInput input_;
  std::optional<SideNetwork> side_;
  Unet unet_;
  std::optional<gesso::ImageInputs> images_;
};

class UnetFamily : public gesso::Family, public gesso::SideNetworks {
 public:
  explicit UnetFamily(Generation generation) : generation_(generation) {}

  const void* extension(std::string_view wanted) const final;
  std::vector<std::string> wrap_classes() const final { return {transformer_block_class, resnet_class}; }
  std::vector<gesso::Exclusion> exclusions() const final { return {}; }
  bool recognises(const gesso::ModelFiles& files) const final;
  std::unique_ptr<gesso::Model> open(gesso::ModelFiles& files, const gesso::Options& options,
                                     gesso::Networks& networks) const final;

  std::vector<std::string> kinds() const final;
  std::string kind_of(const gesso::StoredTensors& tensors) const final;
  std::unique_ptr<gesso::Model> open_with(const gesso::SideRequest& request, gesso::ModelFiles& files,
                                          const gesso::Options& options, gesso::Networks& networks) const final;
  Start start(const std::string& kind, const std::string& tensor) const final;

 protected:
  /// Those of the VAE, CLIP-L, the prediction type and editing, with `own` after the second.
  static std::vector<gesso::Option> options_with(const gesso::Option& own);

 private:
  /// `side` may be null.
  virtual std::unique_ptr<gesso::Model> declare(gesso::ModelFiles& files, const gesso::Options& options,
                                                gesso::Networks& networks, const gesso::SideRequest* side) const = 0;

  Generation generation_;
};

}  // namespace sdxl
