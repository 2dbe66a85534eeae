// FLUX.2 dev and klein: how the encoder, the VAE, the denoiser and the sampler fit together.

#include <gesso/buffers.h>
#include <gesso/parts/autoencoder.h>
#include <gesso/parts/flow.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>

#include <cmath>

#include "families.h"
#include "files.h"
#include "references.h"

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t most_tokens = 512;
const std::string dev_pipeline = "Flux2Pipeline";

/// The model was trained on this text, with its line break.
std::string mistral_chat(const std::string& text) {
  std::string prompt = text;
  for (size_t at = 0; (at = prompt.find("[IMG]", at)) != std::string::npos;) prompt.erase(at, 5);
  return "<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured responses "
         "focusing on "
         "object relationships, object\nattribution and actions without speculation.[/SYSTEM_PROMPT][INST]" +
         prompt + "[/INST]";
}

std::string qwen_chat(const std::string& prompt) {
  return "<|im_start|>user\n" + prompt + "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
}

parts::LanguageModelPart encoder_part(bool dev, const Options& options) {
  parts::LanguageModelPart part{.source = {"text_encoder", "llm"},
                                .mistral = dev,
                                .length = parts::token_count(options, most_tokens, most_tokens)};
  for (const char* name : {"qwen3_4b", "qwen3_8b", "mistral3_24b"})
    part.source.prefixes.push_back(concat("text_encoders.", name, ".transformer."));
  part.taps = dev ? Shape{10, 20, 30} : Shape{9, 18, 27};
  part.chat_template = dev ? mistral_chat : qwen_chat;
  part.tokenizer_on_hub = {dev ? "black-forest-labs/FLUX.2-dev/tokenizer"
                               : "black-forest-labs/FLUX.2-klein-base-4B/tokenizer"};
  return part;
}

/// Black Forest Labs' fit of the sampler's shift: one line in the tokens for 10 steps and one for 200.
double sampling_shift(int64_t token_count, int64_t steps) {
  const auto tokens = static_cast<double>(token_count);
  const double at_10 = 8.73809524e-05 * tokens + 1.89833333;
  const double at_200 = 0.00016927 * tokens + 0.45666666;
  return std::exp(tokens > 4300 ? at_200 : std::lerp(at_10, at_200, static_cast<double>(steps - 10) / 190));
}

class Flux2 final : public Model {
 public:
  Flux2(ModelFiles& files, const Options& options, Networks& networks)
      : dev_(parts::pipeline_class(files) == dev_pipeline),
        distilled_(files.config("model_index.json").flag("is_distilled", false)),
        sizes_(files.config("transformer/config.json"), Generation::flux2),
        shift_(parts::flow_shift(files.config("scheduler/scheduler_config.json"))),
        encoder_(parts::language_model_encoder(encoder_part(dev_, options), files, options, networks)),
        vae_({.folds = true}, files, options, networks),
        transformer_(networks.add(denoiser_spec(Generation::flux2)), sizes_),
        references_(flux2_references(vae_.reduction())) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.patch, vae_.channels(), "the VAE");
    config.require("out_channels", sizes_.out, vae_.channels(), "the VAE");
    config.require("joint_attention_dim", sizes_.text, 3 * parts::qwen_width(files), "the text encoder");
  }

  ModelInfo info() const override {
    const std::string klein = sizes_.width > 3072 ? "9b" : "4b";
    const bool uses_cfg = !dev_ && !distilled_;
    return {.name = dev_ ? "FLUX.2 dev" : concat("FLUX.2 klein", distilled_ ? "" : " base"),
            .size_multiple = vae_.reduction(),
            .timesteps = "logit_normal",
            .training_guidance = 1,
            .samplers = {"euler"},
            .sampling_steps = distilled_ ? 4 : 50,
            .sampling_guidance = distilled_ ? 1.0 : 4.0,
            .uses_negative_prompt = uses_cfg,
            .default_negative_prompt = uses_cfg ? std::optional<std::string>("") : std::nullopt,
            .target_presets = {{"attention", {"*.attn.*"}}},
            .metadata = {{"modelspec.architecture", dev_ ? "Flux.2-dev" : "Flux.2-klein-" + klein},
                         {"modelspec.implementation", "https://github.com/black-forest-labs/flux2"},
                         {"ss_base_model_version", dev_ ? "flux_2_dev" : "flux_2_klein_" + klein},
                         {"ss_network_module", "networks.lora_flux_2"}}};
  }

  const void* extension(std::string_view name) const override {
    if (name == ImageInputs::name) return &references_;
    return name == takes_row_gaps ? this : nullptr;
  }

  std::vector<const TextEncoder*> text_encoders() const override { return {encoder_.get()}; }

  Posterior encode(const Tensor& pixels) const override { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const override { return vae_.decode(latents); }

  NoiseLevel noise_level(double position) const override { return parts::flow_level(position); }

  /// The sampler's own shift depends on its steps, so training takes the config's, as the other trainers do.
  double shift(int64_t width, int64_t height) const override {
    return shift_((width / vae_.reduction()) * (height / vae_.reduction()));
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const Inputs inputs{.patches = noisy,
                        .references = images_in(given),
                        .sigma = time,
                        .guidance = given.at("guidance"),
                        .text = given.at("text_encoder.hidden")};
    return transformer_(inputs).to(at::kFloat);
  }

  Tensor sample(const SampleRequest& request) const override {
    const Shape shape = vae_.latent_shape(request);
    return parts::flow_euler(request.noise(shape), sampling_shift(shape[2] * shape[3], request.steps),
                             1 / static_cast<double>(request.steps), request, parts::guided(*this, request));
  }

 private:
  bool dev_, distilled_;
  Sizes sizes_;
  std::function<double(int64_t)> shift_;
  std::unique_ptr<TextEncoder> encoder_;
  parts::Autoencoder vae_;
  Transformer transformer_;
  ImageInputs references_;
};

class Flux2Family final : public Family {
 public:
  std::string summary() const override { return "FLUX.2 dev, and klein 4B and 9B"; }
  std::vector<std::string> wrap_classes() const override { return block_classes(Generation::flux2); }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE"), parts::part_option("llm", "the text encoder, Mistral or Qwen3"),
            parts::distilled_option("the distilled klein")};
  }

  bool recognises(const ModelFiles& files) const override {
    const std::string pipeline = parts::pipeline_class(files);
    return pipeline == dev_pipeline || pipeline == "Flux2KleinPipeline" || generation_of(files) == Generation::flux2;
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    describe_single_file(files, Generation::flux2, parts::is_distilled_file(files, options));
    return std::make_unique<Flux2>(files, options, networks);
  }

  TextFiles miniature() const override {
    constexpr auto transformer = R"({"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2,
      "attention_head_dim": 16, "axes_dims_rope": [4, 4, 4, 4], "in_channels": 16, "joint_attention_dim": 24})";
    return parts::Miniature("Flux2KleinPipeline")
        .add("transformer/config.json", transformer)
        .add("scheduler/scheduler_config.json", R"({"use_dynamic_shifting": true})")
        .add_language_model("text_encoder", 8, 27)
        .add_vae(4)
        .files();
  }
};

}  // namespace

std::unique_ptr<Family> flux2_family() { return std::make_unique<Flux2Family>(); }

}  // namespace flux
