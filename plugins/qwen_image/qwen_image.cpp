// Qwen-Image: how the encoder, the VAE and the denoiser fit together.

#include <gesso/parts/flow_model.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>

#include "files.h"
#include "transformer.h"

namespace qwen_image {
namespace {

using namespace gesso;

parts::QwenPart encoder_part(const Options& options) {
  return parts::with_describing_template({.kind = parts::QwenPart::Kind::qwen2_5_vl,
                                          .length = parts::token_count(options, 512, 1024),
                                          .tokenizer_on_hub = "Qwen/Qwen-Image/tokenizer"});
}

class QwenImage final : public parts::FlowModel {
 public:
  QwenImage(ModelFiles& files, const Options& options, Networks& networks)
      : FlowModel{parts::qwen_encoder(encoder_part(options), files, options, networks),
                  parts::Autoencoder::of_qwen_image(files, options, networks),
                  files.config("scheduler/scheduler_config.json")},
        sizes_(files.config("transformer/config.json")),
        transformer_(networks.add(denoiser_spec()), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.patch, 4 * latent_channels(), "the VAE");
    config.require("joint_attention_dim", sizes_.text, parts::qwen_width(files), "the text encoder");
  }

  ModelInfo info() const override {
    return completed({.name = "Qwen-Image",
                      .sampling_steps = 50,
                      .sampling_guidance = 4,
                      .default_negative_prompt = " ",
                      .target_presets = {{"default", {"*.attn.*", "*_mlp.*"}}, {"attention", {"*.attn.*"}}},
                      .metadata = {{"modelspec.architecture", "Qwen-Image"},
                                   {"modelspec.implementation", "https://github.com/QwenLM/Qwen-Image"},
                                   {"ss_base_model_version", "qwen_image"},
                                   {"ss_network_module", "networks.lora_qwen_image"}}});
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor text = given.at("text_encoder.hidden");
    return parts::unfold_patches(transformer_(parts::fold_patches(noisy), time, text, text_mask(given))).to(at::kFloat);
  }

 private:
  /// CFG, after which each patch gets back the length that it has for the prompt alone.
  parts::Denoiser guide(const SampleRequest& request) const override {
    if (!request.negative || request.guidance <= 1) return FlowModel::guide(request);
    return [&](const Tensor& x, const Tensor& time) {
      const auto length = [](const Tensor& patches) { return patches.square().sum(1, true).sqrt(); };
      const Tensor towards = parts::fold_patches(predict(x, time, request.prompt));
      const Tensor away = parts::fold_patches(predict(x, time, *request.negative));
      const Tensor both = away + request.guidance * (towards - away);
      return parts::unfold_patches(both * (length(towards) / length(both).clamp_min(1e-30)));
    };
  }

  Sizes sizes_;
  Transformer transformer_;
};

class QwenImageFamily final : public Family {
 public:
  std::string summary() const override { return "Qwen-Image and Qwen-Image-2512"; }
  std::vector<std::string> wrap_classes() const override { return {block_class, modulation_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE"), parts::part_option("llm", "the text encoder, Qwen2.5-VL-7B")};
  }

  bool recognises(const ModelFiles& files) const override {
    return parts::pipeline_class(files) == "QwenImagePipeline" || is_single_file(files);
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    describe_single_file(files);
    return std::make_unique<QwenImage>(files, options, networks);
  }

  TextFiles miniature() const override {
    return parts::Miniature("QwenImagePipeline")
        .add("transformer/config.json", R"({"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 16,
          "axes_dims_rope": [4, 6, 6], "in_channels": 16, "out_channels": 4, "joint_attention_dim": 8})")
        .add("scheduler/scheduler_config.json", R"({"use_dynamic_shifting": true, "shift_terminal": 0.02})")
        .add_language_model("text_encoder", 8, 2)
        .add_qwen_image_vae()
        .files();
  }
};

}  // namespace
}  // namespace qwen_image

GESSO_PLUGIN("qwen_image", GESSO_VERSION, "family:qwen-image") {
  registry.add("qwen-image", std::make_unique<qwen_image::QwenImageFamily>());
}
