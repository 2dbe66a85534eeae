// SD 1.5, and the other releases of Stable Diffusion 1: CLIP-L alone.

#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>

#include "files.h"
#include "unet_model.h"

namespace sdxl {

using namespace gesso;

namespace {

class Sd15 final : public UnetModel {
 public:
  Sd15(ModelFiles& files, const Options& options, Networks& networks, const SideRequest* side)
      : UnetModel(Generation::sd15, clip(files, options, networks), files, options, networks, side),
        clip_skip_(options.get<int64_t>("clip_skip")) {}

  ModelInfo info() const override {
    return completed({.name = "SD 1.5",
                      .resolution = 512,
                      .sampling_guidance = 7.5,
                      .default_negative_prompt = "",
                      .metadata = {{"modelspec.architecture", "stable-diffusion-v1"},
                                   {"modelspec.implementation", "https://github.com/CompVis/stable-diffusion"},
                                   {"ss_base_model_version", "sd_v1"},
                                   {"ss_clip_skip", concat(clip_skip_)}},
                      .encoding_revision = concat("clip_skip ", clip_skip_)});
  }

 private:
  Context context(const Tensor& time, const Conditioning& given) const override {
    return {.time = time, .text = given.at("text_encoder.hidden")};
  }

  static Encoders clip(ModelFiles& files, const Options& options, Networks& networks) {
    const std::string prefix = "cond_stage_model.transformer.";
    const parts::ClipPart part{.source = {"text_encoder", "clip_l", {prefix}},
                               .adapter_prefix = "lora_te",
                               .single_file_prefix = prefix,
                               .chunks = chunk_count(options)};
    Encoders one;
    one.push_back(parts::clip_encoder_with_norm(part, options.get<int64_t>("clip_skip") - 1, files, options, networks));
    return one;
  }

  int64_t clip_skip_;
};

class Sd15Family final : public UnetFamily {
 public:
  Sd15Family() : UnetFamily(Generation::sd15) {}

  std::string summary() const override { return "Stable Diffusion 1.5, and its fine-tunes"; }

  std::vector<Option> options() const override {
    return options_with(
        {.name = "clip_skip",
         .type = OptionType::integer,
         .fallback = int64_t{1},
         .help = "Which of CLIP's layers is read, from the end: 1 is the last, and anime models mostly take 2",
         .min = 1,
         .max = 12});
  }

  TextFiles miniature() const override {
    return parts::Miniature("StableDiffusionPipeline")
        .add("unet/config.json", R"({"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 4,
          "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
          "attention_head_dim": 1, "cross_attention_dim": 16})")
        .add("scheduler/scheduler_config.json", R"({"_class_name": "PNDMScheduler"})")
        .add_clip("text_encoder", 16)
        .add_vae(4)
        .files();
  }

 private:
  std::unique_ptr<Model> declare(ModelFiles& files, const Options& options, Networks& networks,
                                 const SideRequest* side) const override {
    describe_single_file(files, Generation::sd15);
    // The pipeline corrects this in the oldest folders.
    const std::string file = "scheduler/scheduler_config.json";
    if (const ConfigFile scheduler = files.config(file); scheduler.integer("steps_offset", 0) != 1)
      files.describe(file, scheduler.dump(R"({"steps_offset": 1})"));
    return std::make_unique<Sd15>(files, options, networks, side);
  }
};

}  // namespace

std::unique_ptr<Family> sd15_family() { return std::make_unique<Sd15Family>(); }

}  // namespace sdxl
