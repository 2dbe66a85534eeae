// Qwen-Image and Qwen-Image-Edit: how the encoder, the VAE and the denoiser fit together.

#include <gesso/parts/flow_model.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>

#include "edit_encoder.h"
#include "files.h"
#include "resize.h"
#include "transformer.h"

namespace qwen_image {
namespace {

using namespace gesso;

std::unique_ptr<TextEncoder> encoder(Edit edit, ModelFiles& files, const Options& options, Networks& networks) {
  const parts::QwenPart part = parts::with_describing_template({.kind = parts::QwenPart::Kind::qwen2_5_vl,
                                                                .length = parts::token_count(options, 512, 1024),
                                                                .tokenizer_on_hub = "Qwen/Qwen-Image/tokenizer"});
  return edit == Edit::none ? parts::qwen_encoder(part, files, options, networks)
                            : edit_encoder(edit, part, files, options, networks);
}

class QwenImage final : public parts::FlowModel {
 public:
  QwenImage(Edit edit, ModelFiles& files, const Options& options, Networks& networks)
      : FlowModel{encoder(edit, files, options, networks), parts::Autoencoder::of_qwen_image(files, options, networks),
                  files.config("scheduler/scheduler_config.json")},
        edit_(edit),
        inputs_{.most = edit == Edit::plus ? most_references : 1,
                .reference_size = [](Extent image, Extent) { return with_area_of(reference_side, image); }},
        sizes_(files.config("transformer/config.json")),
        transformer_(networks.add(denoiser_spec()), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.patch, 4 * latent_channels(), "the VAE");
    config.require("joint_attention_dim", sizes_.text, parts::qwen_width(files), "the text encoder");
  }

  const void* extension(std::string_view name) const override {
    return name == ImageInputs::name && edit_ != Edit::none ? &inputs_ : FlowModel::extension(name);
  }

  ModelInfo info() const override {
    using Names = std::vector<std::string>;
    return completed({.name = release(),
                      .sampling_steps = 50,
                      .sampling_guidance = 4,
                      .default_negative_prompt = " ",
                      .target_presets = {{"default", {"*.attn.*", "*_mlp.*"}}, {"attention", {"*.attn.*"}}},
                      .single_file_markers = sizes_.references_at_zero ? Names{zero_time_marker} : Names(),
                      .metadata = {{"modelspec.architecture", release()},
                                   {"modelspec.implementation", "https://github.com/QwenLM/Qwen-Image"},
                                   {"ss_base_model_version", "qwen_image"},
                                   {"ss_network_module", "networks.lora_qwen_image"}}});
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Tensor text = given.at("text_encoder.hidden");
    Tensors images{parts::fold_patches(noisy)};
    if (edit_ != Edit::none) std::ranges::transform(images_in(given), std::back_inserter(images), parts::fold_patches);
    return parts::unfold_patches(transformer_(images, time, text, text_mask(given))).to(at::kFloat);
  }

 private:
  std::string release() const {
    if (edit_ == Edit::plus) return sizes_.references_at_zero ? "Qwen-Image-Edit-2511" : "Qwen-Image-Edit-2509";
    return edit_ == Edit::first ? "Qwen-Image-Edit" : "Qwen-Image";
  }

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

  Edit edit_;
  ImageInputs inputs_;
  Sizes sizes_;
  Transformer transformer_;
};

class QwenImageFamily final : public Family {
 public:
  std::string summary() const override { return "Qwen-Image, its 2512, and Qwen-Image-Edit"; }
  std::vector<std::string> wrap_classes() const override { return {block_class, modulation_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE"), parts::part_option("llm", "the text encoder, Qwen2.5-VL-7B"),
            edit_option()};
  }

  bool recognises(const ModelFiles& files) const override { return is_qwen_image(files); }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    return std::make_unique<QwenImage>(describe(files, options), files, options, networks);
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
