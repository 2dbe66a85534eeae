// FLUX.1 dev and schnell: how the encoders, the VAE, the denoiser and the sampler fit together.

#include <gesso/buffers.h>
#include <gesso/parts/autoencoder.h>
#include <gesso/parts/flow.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>

#include "families.h"
#include "files.h"

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t most_tokens = 512;

class Flux1 final : public Model {
 public:
  Flux1(ModelFiles& files, const Options& options, Networks& networks)
      : sizes_(files.config("transformer/config.json"), Generation::flux1),
        recommended_(files.config("model_index.json").section("_gesso")),
        shift_(parts::flow_shift(files.config("scheduler/scheduler_config.json"))),
        clip_(parts::clip_encoder(
            {.source = {"text_encoder", "clip_l", {"text_encoders.clip_l.transformer."}}, .adapter_prefix = "lora_te1"},
            files, options, networks)),
        t5_(parts::t5_encoder(
            {"text_encoder_2",
             parts::token_count(options, recommended_.size("max_tokens", sizes_.guided ? most_tokens : 256),
                                most_tokens)},
            files, options, networks)),
        vae_({.scaling = 0.3611, .shift = 0.1159}, files, options, networks),
        transformer_(networks.add(denoiser_spec(Generation::flux1)), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.patch, 4 * vae_.channels(), "the VAE");
    config.require("joint_attention_dim", sizes_.text, files.config("text_encoder_2/config.json").size("d_model"),
                   "T5");
    config.require("pooled_projection_dim", sizes_.pooled,
                   files.config("text_encoder/config.json").size("hidden_size", 512), "CLIP");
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
            .target_presets = {{"attention", {"*.attn.*"}}},
            .metadata = {{"modelspec.architecture", "flux-1-" + release},
                         {"modelspec.implementation", "https://github.com/black-forest-labs/flux"},
                         {"ss_base_model_version", "flux1"},
                         {"ss_network_module", "networks.lora_flux"}}};
  }

  const void* extension(std::string_view name) const override { return name == takes_row_gaps ? this : nullptr; }

  std::vector<const TextEncoder*> text_encoders() const override { return {clip_.get(), t5_.get()}; }

  Posterior encode(const Tensor& pixels) const override { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const override { return vae_.decode(latents); }

  NoiseLevel noise_level(double position) const override { return parts::flow_level(position); }

  double shift(int64_t width, int64_t height) const override {
    return shift_((width / patch_side()) * (height / patch_side()));
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor patches = transformer_(parts::fold_patches(noisy), time, given.at("guidance"),
                                        given.at("text_encoder_2.hidden"), given.at("text_encoder.pooled"));
    return parts::unfold_patches(patches).to(at::kFloat);
  }

  Tensor sample(const SampleRequest& request) const override {
    return parts::flow_euler(request.noise(vae_.latent_shape(request)), shift(request.width, request.height),
                             1 / static_cast<double>(request.steps), request, parts::guided(*this, request));
  }

 private:
  /// In pixels.
  int64_t patch_side() const { return 2 * vae_.reduction(); }

  Sizes sizes_;
  ConfigFile recommended_;  ///< defaults that a model may state for itself
  std::function<double(int64_t)> shift_;
  std::unique_ptr<TextEncoder> clip_, t5_;
  parts::Autoencoder vae_;
  Transformer transformer_;
};

class Flux1Family final : public Family {
 public:
  std::string summary() const override { return "FLUX.1 dev and schnell"; }
  std::vector<std::string> wrap_classes() const override { return block_classes(Generation::flux1); }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE"), parts::part_option("clip_l", "CLIP-L"),
            parts::part_option("t5", "T5")};
  }

  bool recognises(const ModelFiles& files) const override {
    return parts::pipeline_class(files) == "FluxPipeline" || generation_of(files) == Generation::flux1;
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    describe_single_file(files, Generation::flux1);
    return std::make_unique<Flux1>(files, options, networks);
  }

  TextFiles miniature() const override {
    constexpr auto transformer = R"({"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2,
      "attention_head_dim": 16, "axes_dims_rope": [4, 6, 6], "in_channels": 16, "joint_attention_dim": 24,
      "pooled_projection_dim": 8, "guidance_embeds": true})";
    return parts::Miniature("FluxPipeline")
        .add("transformer/config.json", transformer)
        .add("scheduler/scheduler_config.json", R"({"use_dynamic_shifting": true})")
        .add_clip("text_encoder", 8)
        .add_t5("text_encoder_2", 24)
        .add_vae(4)
        .files();
  }
};

}  // namespace

std::unique_ptr<Family> flux1_family() { return std::make_unique<Flux1Family>(); }

}  // namespace flux
