// Krea 2: how the encoder, the VAE and the denoiser fit together.

#include <gesso/parts/flow_model.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>

#include "files.h"
#include "transformer.h"

namespace krea2 {
namespace {

using namespace gesso;

constexpr const char* taps_key = "text_encoder_select_layers";

Shape taps_in(const ConfigFile& index) {
  Shape taps = index.sizes(taps_key, {2, 5, 8, 11, 14, 17, 20, 23, 26, 29, 32, 35});
  if (std::ranges::adjacent_find(taps, std::greater_equal()) != taps.end()) index.reject(taps_key, "rising numbers");
  return taps;
}

parts::QwenPart encoder_part(const ConfigFile& index, const Options& options) {
  return parts::with_describing_template({.kind = parts::QwenPart::Kind::qwen3_vl,
                                          .prefix = "language_model.",
                                          .length = parts::token_count(options, 512, 1024),
                                          .taps = taps_in(index),
                                          .tokenizer_on_hub = "Qwen/Qwen3-VL-4B-Instruct",
                                          .keeps_after = true});
}

class Krea2 final : public parts::FlowModel {
 public:
  Krea2(const ConfigFile& index, ModelFiles& files, const Options& options, Networks& networks)
      : FlowModel{parts::qwen_encoder(encoder_part(index, options), files, options, networks),
                  parts::Autoencoder::of_qwen_image(files, options, networks),
                  files.config("scheduler/scheduler_config.json")},
        turbo_(index.flag("is_distilled", false)),
        sizes_(files.config("transformer/config.json")),
        transformer_(networks.add(denoiser_spec()), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.patch, 4 * latent_channels(), "the VAE");
    config.require("text_hidden_dim", sizes_.text.width, parts::qwen_width(files), "the text encoder");
    config.require("num_text_layers", sizes_.text_layers, std::ssize(taps_in(index)), taps_key);
  }

  ModelInfo info() const override {
    return completed({.name = turbo_ ? "Krea 2 Turbo" : "Krea 2 Raw",
                      .sampling_steps = turbo_ ? 8 : 28,
                      .sampling_guidance = turbo_ ? 1 : 5.5,
                      .target_presets = {{"default", {"blocks", "img_in", "time_*", "txt_in.*", "final_layer.linear"}},
                                         {"attention", {"*.attn.*"}}},
                      .metadata = {{"modelspec.architecture", "Krea-2"},
                                   {"modelspec.implementation", "https://github.com/krea-ai/krea-2"},
                                   {"ss_base_model_version", "krea2"},
                                   {"ss_network_module", "networks.lora_krea2"}}});
  }

  double shift(int64_t width, int64_t height) const override {
    return turbo_ ? std::exp(1.15) : FlowModel::shift(width, height);
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor patches =
        transformer_(parts::fold_patches(noisy), time, given.at("text_encoder.hidden"), text_mask(given));
    return parts::unfold_patches(patches).to(at::kFloat);
  }

 private:
  bool turbo_;
  Sizes sizes_;
  Transformer transformer_;
};

class Krea2Family final : public Family {
 public:
  std::string summary() const override { return "Krea 2 Raw and Turbo"; }
  std::vector<std::string> wrap_classes() const override { return {block_class, fusion_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE, which is Qwen-Image's"),
            parts::part_option("llm", "the text encoder, Qwen3-VL-4B"), parts::distilled_option("Krea 2 Turbo")};
  }

  bool recognises(const ModelFiles& files) const override {
    return parts::pipeline_class(files) == "Krea2Pipeline" || is_single_file(files);
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    describe_single_file(files, parts::is_distilled_file(files, options));
    return std::make_unique<Krea2>(files.config("model_index.json"), files, options, networks);
  }

  TextFiles miniature() const override {
    constexpr auto transformer = R"({"num_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
      "attention_head_dim": 16, "axes_dims_rope": [4, 6, 6], "intermediate_size": 40, "in_channels": 16,
      "text_hidden_dim": 16, "num_text_layers": 3, "text_num_attention_heads": 2, "text_num_key_value_heads": 2,
      "text_intermediate_size": 24, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1})";
    return parts::Miniature("")
        .add("model_index.json", R"({"_class_name": "Krea2Pipeline", "text_encoder_select_layers": [1, 2, 3]})")
        .add("transformer/config.json", transformer)
        .add("scheduler/scheduler_config.json", R"({"use_dynamic_shifting": true})")
        .add_language_model("text_encoder", 16, 4)
        .add_qwen_image_vae()
        .files();
  }
};

}  // namespace
}  // namespace krea2

GESSO_PLUGIN("krea2", GESSO_VERSION, "family:krea2") { registry.add("krea2", std::make_unique<krea2::Krea2Family>()); }
