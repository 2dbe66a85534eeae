// Anima: how the encoder, the VAE and the denoiser fit together.

#include <gesso/family_extensions.h>
#include <gesso/parts/flow_model.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>

#include "files.h"
#include "text.h"
#include "transformer.h"

namespace anima {
namespace {

using namespace gesso;

class Anima final : public parts::FlowModel {
 public:
  Anima(bool turbo, ModelFiles& files, const Options& options, Networks& networks)
      : FlowModel{text_encoder(files, options, networks), parts::Autoencoder::of_qwen_image(files, options, networks),
                  files.config("scheduler/scheduler_config.json")},
        turbo_(turbo),
        sizes_(files.config("transformer/config.json")),
        transformer_(networks.add(denoiser_spec()), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.channels, latent_channels(), "the VAE");
    config.require("text_embed_dim", sizes_.text,
                   files.config(concat(conditioner_folder, "/config.json")).size("target_dim", 1024),
                   "the text conditioner");
  }

  ModelInfo info() const override {
    return completed({.name = turbo_ ? "Anima Turbo" : "Anima",
                      .sampling_steps = turbo_ ? 10 : 50,
                      .sampling_guidance = turbo_ ? 1.0 : 4.0,
                      .target_presets = {{"default", {"*.attn?.*", "*.ff.*"}}, {"attention", {"*.attn?.*"}}},
                      .metadata = {{"modelspec.architecture", "anima-preview"},
                                   {"modelspec.implementation", "https://huggingface.co/circlestone-labs/Anima"},
                                   {"ss_base_model_version", "anima"},
                                   {"ss_network_module", "networks.lora_anima"}}});
  }

  /// ComfyUI knows none of diffusers' paths for this model, and diffusers knows the original ones.
  const void* extension(std::string_view name) const override {
    static constexpr AdapterPaths paths = AdapterPaths::original;
    return name == adapter_paths ? &paths : FlowModel::extension(name);
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor patches = transformer_(parts::fold_patches(noisy), time, given.at("text_encoder.hidden"));
    return parts::unfold_patches(parts::with_channels_first(patches)).to(at::kFloat);
  }

 private:
  bool turbo_;
  Sizes sizes_;
  Transformer transformer_;
};

class AnimaFamily final : public Family {
 public:
  std::string summary() const override { return "Anima"; }
  std::vector<std::string> wrap_classes() const override { return {block_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  /// It takes a lower learning rate than other models do.
  const void* extension(std::string_view name) const override {
    static constexpr double share = 0.3;
    return name == default_rate_share ? &share : nullptr;
  }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE, which is Qwen-Image's"),
            parts::part_option("llm", "the text encoder, Qwen3-0.6B"), parts::distilled_option("Anima Turbo")};
  }

  bool recognises(const ModelFiles& files) const override {
    return pipeline_class(files) == pipeline || is_single_file(files);
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    describe_single_file(files);
    pipeline_class(files);  // an export gets the configs that were read
    return std::make_unique<Anima>(parts::is_distilled_file(files, options), files, options, networks);
  }

  TextFiles miniature() const override {
    return parts::Miniature(pipeline)
        .add("transformer/config.json", R"({"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16,
          "in_channels": 4, "out_channels": 4, "text_embed_dim": 16, "adaln_lora_dim": 8})")
        .add("text_conditioner/config.json", R"({"source_dim": 8, "target_dim": 16, "model_dim": 16, "num_layers": 1,
          "num_attention_heads": 2, "target_vocab_size": 64, "min_sequence_length": 24})")
        .add("scheduler/scheduler_config.json", R"({"shift": 3})")
        .add("t5_tokenizer/tokenizer.json",
             parts::Miniature("").add_t5("text_encoder", 8).files().at("tokenizer/tokenizer.json"))
        .add_language_model("text_encoder", 8, 2)
        .add_qwen_image_vae()
        .files();
  }
};

}  // namespace
}  // namespace anima

GESSO_PLUGIN("anima", GESSO_VERSION, "family:anima") { registry.add("anima", std::make_unique<anima::AnimaFamily>()); }
