// SDXL: its two text encoders, and what its UNet is told beside the text.

#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>

#include "files.h"
#include "unet_model.h"

namespace sdxl {

using namespace gesso;

namespace {

parts::ClipPart clip_part(bool large, const Options& options) {
  const std::string prefix = large ? "conditioner.embedders.0.transformer." : "conditioner.embedders.1.model.";
  return {.source = {large ? "text_encoder" : "text_encoder_2", large ? "clip_l" : "clip_g", {prefix}},
          .adapter_prefix = large ? "lora_te1" : "lora_te2",
          .single_file_prefix = prefix,
          .projects = !large,
          .open_clip = !large,
          .chunks = chunk_count(options)};
}

class Sdxl final : public UnetModel {
 public:
  Sdxl(ModelFiles& files, const Options& options, Networks& networks, const SideRequest* side)
      : UnetModel(Generation::sdxl, both_clips(files, options, networks), files, options, networks, side),
        zeros_for_no_negative_(files.config("model_index.json").flag("force_zeros_for_empty_prompt", true)) {
    const int64_t pooled = files.config("text_encoder_2/config.json").size("projection_dim", 512);
    files.config("unet/config.json")
        .require("projection_class_embeddings_input_dim", sizes().added, pooled + 6 * sizes().size_features, "CLIP-G");
  }

  ModelInfo info() const override {
    return completed({.name = "SDXL",
                      .sampling_guidance = 5,
                      .default_negative_prompt = zeros_for_no_negative_ ? std::nullopt : std::optional<std::string>(""),
                      .metadata = {{"modelspec.architecture", "stable-diffusion-xl-v1-base"},
                                   {"modelspec.implementation", "https://github.com/Stability-AI/generative-models"},
                                   {"ss_base_model_version", "sdxl_base_v1-0"}}});
  }

  Tensor sample(const SampleRequest& asked) const override {
    SampleRequest request = asked;
    if (!request.negative) {
      for (auto& [name, tensor] : request.negative.emplace(request.prompt)) {
        if (name.starts_with("text_encoder")) tensor = at::zeros_like(tensor);
      }
    }
    return UnetModel::sample(request);
  }

 private:
  Context context(const Tensor& time, const Conditioning& given) const override {
    return {.time = time,
            .text = at::cat({given.at("text_encoder.hidden"), given.at("text_encoder_2.hidden")}, -1),
            .pooled = given.at("text_encoder_2.pooled"),
            .geometry = given.at("geometry")};
  }

  static Encoders both_clips(ModelFiles& files, const Options& options, Networks& networks) {
    Encoders both;
    both.push_back(parts::clip_encoder_without_pooling(clip_part(true, options), files, options, networks));
    both.push_back(parts::clip_encoder(clip_part(false, options), files, options, networks));
    return both;
  }

  bool zeros_for_no_negative_;
};

class SdxlFamily final : public UnetFamily {
 public:
  SdxlFamily() : UnetFamily(Generation::sdxl) {}

  std::string summary() const override { return "SDXL, with epsilon or v-prediction"; }
  std::vector<Option> options() const override { return options_with(parts::part_option("clip_g", "CLIP-G")); }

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

 private:
  std::unique_ptr<Model> declare(ModelFiles& files, const Options& options, Networks& networks,
                                 const SideRequest* side) const override {
    describe_single_file(files, Generation::sdxl);
    return std::make_unique<Sdxl>(files, options, networks, side);
  }
};

}  // namespace

std::unique_ptr<Family> sdxl_family() { return std::make_unique<SdxlFamily>(); }

}  // namespace sdxl
