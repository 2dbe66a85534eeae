// Z-Image: how the encoder, the VAE and the denoiser fit together.

#include <gesso/parts/flow_model.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>

#include "files.h"
#include "transformer.h"

namespace z_image {
namespace {

using namespace gesso;

constexpr const char* scheduler_file = "scheduler/scheduler_config.json";

parts::QwenPart encoder_part(const Options& options) {
  return {.length = parts::token_count(options, 512, 1024),
          .taps = {-1},
          .tokenizer_on_hub = "Tongyi-MAI/Z-Image-Turbo/tokenizer",
          .before = "<|im_start|>user\n",
          .after = "<|im_end|>\n<|im_start|>assistant\n",
          .row_multiple = token_multiple};
}

class ZImage final : public parts::FlowModel {
 public:
  ZImage(ModelFiles& files, const Options& options, Networks& networks)
      : FlowModel{parts::qwen_encoder(encoder_part(options), files, options, networks),
                  parts::Autoencoder({.scaling = 0.3611, .shift = 0.1159}, files, options, networks),
                  files.config(scheduler_file)},
        turbo_(files.config(scheduler_file).number("shift", 1) <= 3),  // nothing else tells the two apart
        sizes_(files.config("transformer/config.json")),
        transformer_(networks.add(denoiser_spec()), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.channels, latent_channels(), "the VAE");
    config.require("cap_feat_dim", sizes_.text, parts::qwen_width(files), "the text encoder");
  }

  ModelInfo info() const override {
    return completed({.name = turbo_ ? "Z-Image Turbo" : "Z-Image base",
                      .sampling_steps = turbo_ ? 8 : 50,
                      .sampling_guidance = turbo_ ? 1.0 : 5.0,
                      .target_presets = {{"default", {"layers.*.attention.*", "layers.*.feed_forward.*"}},
                                         {"attention", {"*.attention.*"}}},
                      .metadata = {{"modelspec.architecture", "Z-Image"},
                                   {"modelspec.implementation", "https://github.com/Tongyi-MAI/Z-Image"},
                                   {"ss_base_model_version", "z_image"},
                                   {"ss_network_module", "networks.lora_zimage"}}});
  }

  /// The network's time runs the other way, so it predicts latent - noise.
  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor patches =
        transformer_(parts::with_channels_last(parts::fold_patches(noisy)), 1 - time,
                     {given.at("text_encoder.hidden"), given.at("text_encoder.real"), text_mask(given)});
    return -parts::unfold_patches(parts::with_channels_first(patches)).to(at::kFloat);
  }

 private:
  bool turbo_;
  Sizes sizes_;
  Transformer transformer_;
};

class ZImageFamily final : public Family {
 public:
  std::string summary() const override { return "Z-Image and Z-Image Turbo"; }
  std::vector<std::string> wrap_classes() const override { return {block_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE, which is FLUX.1's"),
            parts::part_option("llm", "the text encoder, Qwen3-4B"), parts::distilled_option("Z-Image Turbo")};
  }

  bool recognises(const ModelFiles& files) const override {
    return parts::pipeline_class(files) == "ZImagePipeline" || is_single_file(files);
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    describe_single_file(files, parts::is_distilled_file(files, options));
    return std::make_unique<ZImage>(files, options, networks);
  }

  TextFiles miniature() const override {
    return parts::Miniature("ZImagePipeline")
        .add("transformer/config.json", R"({"dim": 48, "n_heads": 3, "axes_dims": [4, 6, 6], "n_layers": 2,
          "n_refiner_layers": 1, "in_channels": 4, "cap_feat_dim": 8})")
        .add(scheduler_file, R"({"shift": 6})")
        .add_language_model("text_encoder", 8, 3)
        .add_vae(4)
        .files();
  }
};

}  // namespace
}  // namespace z_image

GESSO_PLUGIN("z_image", GESSO_VERSION, "family:z-image") {
  registry.add("z-image", std::make_unique<z_image::ZImageFamily>());
}
