#pragma once

#include <gesso/parts/autoencoder.h>
#include <gesso/parts/flow.h>
#include <gesso/parts/single_file.h>

/// For models of rectified flow on 2x2 patches, with one text encoder and CFG. Since SDK 1.1.
namespace gesso::parts {

/// All of such a model but its denoiser. It has `takes_row_gaps`.
class FlowModel : public Model {
 public:
  const void* extension(std::string_view name) const override;
  std::vector<const TextEncoder*> text_encoders() const final { return {encoder_.get()}; }
  Posterior encode(const Tensor& pixels) const final { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const final { return vae_.decode(latents); }
  NoiseLevel noise_level(double position) const final { return flow_level(position); }
  double shift(int64_t width, int64_t height) const override;
  Tensor sample(const SampleRequest& request) const final;

 protected:
  FlowModel(std::unique_ptr<TextEncoder> encoder, Autoencoder vae, const ConfigFile& scheduler);

  /// With what all such models share filled in.
  ModelInfo completed(ModelInfo info) const;
  /// What the sampler follows.
  virtual Denoiser guide(const SampleRequest& request) const { return guided(*this, request); }
  int64_t latent_channels() const { return vae_.channels(); }

  /// The encoder's mask if the micro-batch's texts differ in length, and otherwise undefined.
  Tensor text_mask(const Conditioning& given) const;

 private:
  std::unique_ptr<TextEncoder> encoder_;
  Autoencoder vae_;
  std::function<double(int64_t)> shift_;
  double terminal_;
};

/// For attention, from a mask [B, T] of the text that may be undefined: so many image tokens come before it and after.
Tensor key_mask(const Tensor& text_mask, int64_t before, int64_t after);

using JsonFields = std::vector<std::pair<std::string, Value>>;

/// What diffusers' folder of a single file would hold.
struct FlowFolder {
  std::string pipeline;                ///< empty for no model_index.json
  std::string denoiser, encoder, vae;  ///< their classes
  JsonFields denoiser_config, scheduler_config;
  JsonFields index;  ///< beyond the parts
};

/// Supplies those configs, and says that the transformer is `denoiser`.
void describe_flow_folder(ModelFiles& files, const StoredTensors& denoiser, FlowFolder folder);

}  // namespace gesso::parts
