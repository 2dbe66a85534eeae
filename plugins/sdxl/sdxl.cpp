// SDXL: how the encoders, the VAE, the UNet and the samplers fit together.

#include <gesso/buffers.h>
#include <gesso/parts/autoencoder.h>
#include <gesso/parts/ddpm.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>
#include <gesso/prediction.h>

#include "files.h"
#include "prediction.h"

namespace sdxl {
namespace {

using namespace gesso;

/// A chunk holds 75 tokens of text, and 77 with its start and end. People ask for either number.
int64_t chunk_count(const Options& options) {
  constexpr int64_t chunk = 77;
  return (parts::token_count(options, chunk, 20 * chunk) + chunk - 1) / chunk;
}

parts::ClipPart clip_part(bool large, const Options& options) {
  const std::string prefix = large ? "conditioner.embedders.0.transformer." : "conditioner.embedders.1.model.";
  return {.source = {large ? "text_encoder" : "text_encoder_2", large ? "clip_l" : "clip_g", {prefix}},
          .adapter_prefix = large ? "lora_te1" : "lora_te2",
          .single_file_prefix = prefix,
          .projects = !large,
          .open_clip = !large,
          .chunks = chunk_count(options)};
}

class Sdxl final : public Model {
 public:
  Sdxl(ModelFiles& files, const Options& options, Networks& networks)
      : sizes_(files.config("unet/config.json")),
        zeros_for_no_negative_(files.config("model_index.json").flag("force_zeros_for_empty_prompt", true)),
        prediction_origin_(settle_prediction(files, options)),
        process_(files.config("scheduler/scheduler_config.json")),
        clip_l_(parts::clip_encoder_without_pooling(clip_part(true, options), files, options, networks)),
        clip_g_(parts::clip_encoder(clip_part(false, options), files, options, networks)),
        vae_({.scaling = 0.13025, .single_file_prefix = "first_stage_model."}, files, options, networks),
        unet_(networks.add(denoiser_spec(sizes_)), sizes_) {
    const ConfigFile config = files.config("unet/config.json");
    const ConfigFile large = files.config("text_encoder/config.json");
    const ConfigFile giant = files.config("text_encoder_2/config.json");
    config.require("in_channels", sizes_.channels, vae_.channels(), "the VAE");
    config.require("cross_attention_dim", sizes_.text, large.size("hidden_size", 512) + giant.size("hidden_size", 512),
                   "the two CLIPs");
    config.require("projection_class_embeddings_input_dim", sizes_.added,
                   giant.size("projection_dim", 512) + 6 * sizes_.size_features, "CLIP-G");
  }

  ModelInfo info() const override {
    const bool v = process_.predicts_v();
    ModelInfo info{.name = concat("SDXL", v ? " (v-prediction" : "",
                                  v && process_.zero_terminal_snr() ? ", zero terminal SNR" : "", v ? ")" : ""),
                   .size_multiple = vae_.reduction(),
                   .samplers = process_.samplers(),
                   .sampling_steps = 50,
                   .sampling_guidance = 5,
                   .uses_negative_prompt = true,
                   .target_presets = {{"default", {"*.attentions.*"}}, {"attention", {"*.attn?.*"}}},
                   .metadata = {{"modelspec.architecture", "stable-diffusion-xl-v1-base"},
                                {"modelspec.implementation", "https://github.com/Stability-AI/generative-models"},
                                {"modelspec.prediction_type", v ? "v" : "epsilon"},
                                {"ss_base_model_version", "sdxl_base_v1-0"},
                                {"ss_network_module", "networks.lora"}}};
    if (!zeros_for_no_negative_) info.default_negative_prompt = "";
    if (v) info.single_file_markers.emplace_back("v_pred");
    if (v && process_.zero_terminal_snr()) info.single_file_markers.emplace_back("ztsnr");
    return info;
  }

  const void* extension(std::string_view name) const override {
    if (name == takes_row_gaps) return this;
    return name == prediction_origin ? prediction_origin_.c_str() : nullptr;
  }

  std::vector<const TextEncoder*> text_encoders() const override { return {clip_l_.get(), clip_g_.get()}; }

  Posterior encode(const Tensor& pixels) const override { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const override { return vae_.decode(latents); }

  NoiseLevel noise_level(double position) const override { return process_.level(position); }
  double shift(int64_t /*width*/, int64_t /*height*/) const override { return 1; }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor text = at::cat({given.at("text_encoder.hidden"), given.at("text_encoder_2.hidden")}, -1);
    return unet_(noisy, time, text, given.at("text_encoder_2.pooled"), given.at("geometry")).to(at::kFloat);
  }

  Tensor sample(const SampleRequest& asked) const override {
    SampleRequest request = asked;
    if (!request.negative) {
      for (auto& [name, tensor] : request.negative.emplace(request.prompt)) {
        if (name.starts_with("text_encoder")) tensor = at::zeros_like(tensor);
      }
    }
    return process_.sample(request.noise(vae_.latent_shape(request)), request, parts::guided(*this, request));
  }

 private:
  Sizes sizes_;
  bool zeros_for_no_negative_;
  std::string prediction_origin_;
  parts::Ddpm process_;
  std::unique_ptr<TextEncoder> clip_l_, clip_g_;
  parts::Autoencoder vae_;
  Unet unet_;
};

class SdxlFamily final : public Family {
 public:
  std::string summary() const override { return "SDXL, with epsilon or v-prediction"; }
  std::vector<std::string> wrap_classes() const override { return {transformer_block_class, resnet_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    std::vector<Option> all{parts::part_option("vae", "the VAE"), parts::part_option("clip_l", "CLIP-L"),
                            parts::part_option("clip_g", "CLIP-G")};
    std::ranges::copy(prediction_options(), std::back_inserter(all));
    return all;
  }

  bool recognises(const ModelFiles& files) const override {
    return parts::pipeline_class(files) == "StableDiffusionXLPipeline" || is_single_file(files);
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    describe_single_file(files);
    return std::make_unique<Sdxl>(files, options, networks);
  }

  TextFiles miniature() const override {
    constexpr auto unet = R"({"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 4,
      "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
      "transformer_layers_per_block": 1, "attention_head_dim": 2, "use_linear_projection": true,
      "cross_attention_dim": 24, "addition_embed_type": "text_time", "addition_time_embed_dim": 4,
      "projection_class_embeddings_input_dim": 40})";
    return parts::Miniature("StableDiffusionXLPipeline")
        .add("unet/config.json", unet)
        .add("scheduler/scheduler_config.json", "{}")
        .add_clip("text_encoder", 8)
        .add_clip("text_encoder_2", 16)
        .add_vae(4)
        .files();
  }
};

}  // namespace
}  // namespace sdxl

GESSO_PLUGIN("sdxl", GESSO_VERSION, "family:sdxl") { registry.add("sdxl", std::make_unique<sdxl::SdxlFamily>()); }
