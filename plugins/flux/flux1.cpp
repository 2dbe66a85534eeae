// FLUX.1 dev and schnell: how the encoders, the VAE, the denoiser and the sampler fit together.

#include "flux1.h"

#include <gesso/parts/autoencoder.h>
#include <gesso/parts/clip.h>
#include <gesso/parts/flow.h>
#include <gesso/parts/t5.h>
#include <gesso/parts/tokenizer.h>

#include "layout.h"
#include "transformer.h"

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t most_tokens = 512;

class PooledEncoder final : public TextEncoder {
 public:
  PooledEncoder(const ModelFiles& files, Networks& networks)
      : tokenizer_(parts::Tokenizer::clip(files.path("tokenizer"))), clip_(files, folder(), "lora_te1", networks) {}

  std::string folder() const override { return "text_encoder"; }
  int64_t length() const override { return clip_.length(); }
  Tokens tokenize(const std::string& text) const override { return tokenizer_(text, length()); }
  TensorMap encode(const Tensor& ids) const override { return {{"pooled", clip_(ids).pooled}}; }

 private:
  parts::Tokenizer tokenizer_;
  parts::Clip clip_;
};

class SequenceEncoder final : public TextEncoder {
 public:
  SequenceEncoder(const ModelFiles& files, int64_t length, Networks& networks)
      : length_(length),
        tokenizer_(parts::Tokenizer::t5(files.path("tokenizer_2"))),
        t5_(files, folder(), "lora_te3", networks) {
    if (length > most_tokens) {
      fail("FLUX.1 takes at most ", most_tokens, " tokens, and ", length, " were asked for. Lower max_tokens.");
    }
  }

  std::string folder() const override { return "text_encoder_2"; }
  int64_t length() const override { return length_; }
  Tokens tokenize(const std::string& text) const override { return tokenizer_(text, length_); }
  TensorMap encode(const Tensor& ids) const override { return {{"text", t5_(ids)}}; }

 private:
  int64_t length_;
  parts::Tokenizer tokenizer_;
  parts::T5 t5_;
};

class Flux1 final : public Model {
 public:
  Flux1(const ModelFiles& files, const Options& options, Networks& networks)
      : sizes_(files.config("transformer/config.json")),
        recommended_(files.config("model_index.json").section("_gesso")),
        shift_(parts::flow_shift(files.config("scheduler/scheduler_config.json"))),
        pooled_(files, networks),
        sequence_(files, token_count(options), networks),
        vae_(files, "vae", networks),
        transformer_(
            networks.add({.folder = "transformer", .adapter_prefix = "lora_unet", .original_path = original_path}),
            sizes_) {
    const auto require = [&](const char* key, int64_t value, int64_t needed, const char* source) {
      if (value != needed) files.config("transformer/config.json").reject(key, concat(needed, " to match ", source));
    };
    require("in_channels", sizes_.patch, 4 * vae_.channels(), "the VAE");
    require("joint_attention_dim", sizes_.text, files.config("text_encoder_2/config.json").size("d_model"), "T5");
    require("pooled_projection_dim", sizes_.pooled, files.config("text_encoder/config.json").size("hidden_size", 512),
            "CLIP");
  }

  ModelInfo info() const override {
    const std::string release = sizes_.guided ? "dev" : "schnell";
    return {.name = "FLUX.1 " + release,
            .size_multiple = patch_side(),
            .resolution = recommended_.size("resolution", 1024),
            .timesteps = "logit_normal",
            .training_guidance = 1,
            .samplers = {"euler"},
            .sampling_steps = recommended_.size("steps", sizes_.guided ? 28 : 4),
            .sampling_guidance = sizes_.guided ? 3.5 : 0,
            .adapter_metadata = {{"modelspec.architecture", "flux-1-" + release + "/lora"},
                                 {"modelspec.implementation", "https://github.com/black-forest-labs/flux"},
                                 {"ss_base_model_version", "flux1"},
                                 {"ss_network_module", "networks.lora_flux"}}};
  }

  std::vector<const TextEncoder*> text_encoders() const override { return {&pooled_, &sequence_}; }

  Posterior encode(const Tensor& pixels) const override { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const override { return vae_.decode(latents); }

  NoiseLevel noise_level(double position) const override { return parts::flow_level(position); }

  double shift(int64_t width, int64_t height) const override {
    return shift_((width / patch_side()) * (height / patch_side()));
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    return transformer_(noisy, time, given.at("guidance"), given.at("text"), given.at("pooled")).to(at::kFloat);
  }

  Tensor sample(const SampleRequest& request) const override {
    const Shape shape{1, vae_.channels(), request.height / vae_.reduction(), request.width / vae_.reduction()};
    return parts::flow_euler(request.noise(shape), shift(request.width, request.height), request,
                             [&](const Tensor& x, const Tensor& sigma) { return predict(x, sigma, request.prompt); });
  }

 private:
  /// In pixels.
  int64_t patch_side() const { return 2 * vae_.reduction(); }

  int64_t token_count(const Options& options) const {
    const auto* chosen = options.find<int64_t>("max_tokens");
    return chosen != nullptr ? *chosen : recommended_.size("max_tokens", sizes_.guided ? most_tokens : 256);
  }

  Sizes sizes_;
  ConfigFile recommended_;  ///< defaults that a model may state for itself
  std::function<double(int64_t)> shift_;
  PooledEncoder pooled_;
  SequenceEncoder sequence_;
  parts::Autoencoder vae_;
  Transformer transformer_;
};

class Flux1Family final : public Family {
 public:
  std::string summary() const override { return "FLUX.1 dev and schnell"; }
  std::vector<std::string> wrap_classes() const override { return {double_block_class, single_block_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  bool recognises(const ModelFiles& files) const override {
    return files.has("model_index.json") && files.config("model_index.json").text("_class_name", "") == "FluxPipeline";
  }

  std::unique_ptr<Model> open(const ModelFiles& files, const Options& options, Networks& networks) const override {
    return std::make_unique<Flux1>(files, options, networks);
  }
};

}  // namespace

std::unique_ptr<Family> flux1_family() { return std::make_unique<Flux1Family>(); }

}  // namespace flux
