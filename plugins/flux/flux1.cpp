// FLUX.1 dev, schnell, Kontext and Fill: how the encoders, the VAE, the denoiser and the sampler fit together.

#include <gesso/buffers.h>
#include <gesso/parts/autoencoder.h>
#include <gesso/parts/flow.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>

#include "controlnet.h"
#include "families.h"
#include "files.h"
#include "references.h"

namespace flux {

using namespace gesso;

namespace {

constexpr int64_t most_t5_tokens = 512;
const std::string kontext_pipeline = "FluxKontextPipeline";

/// Fill's mask is not scaled down: each square of pixels that a latent spans becomes channels.
Tensor mask_patches(const Tensor& mask, int64_t side) {
  const Tensor squares = mask.select(1, 0).unflatten(2, {-1, side}).unflatten(1, {-1, side});
  return parts::fold_patches(squares.permute({0, 2, 4, 1, 3}).flatten(1, 2));
}

class Flux1 final : public Model {
 public:
  Flux1(ModelFiles& files, const Options& options, Networks& networks, const SideRequest* side)
      : sizes_(files.config("transformer/config.json"), Generation::flux1),
        kontext_(parts::pipeline_class(files) == kontext_pipeline),
        fills_(sizes_.patch > sizes_.out),
        recommended_(files.config("model_index.json").section("_gesso")),
        shift_(parts::flow_shift(files.config("scheduler/scheduler_config.json"))),
        clip_(parts::clip_encoder(
            {.source = {"text_encoder", "clip_l", {"text_encoders.clip_l.transformer."}}, .adapter_prefix = "lora_te1"},
            files, options, networks)),
        t5_(parts::t5_encoder(
            {"text_encoder_2",
             parts::token_count(options, recommended_.size("max_tokens", sizes_.guided ? most_t5_tokens : 256),
                                most_t5_tokens)},
            files, options, networks)),
        vae_({.scaling = 0.3611, .shift = 0.1159}, files, options, networks),
        transformer_(networks.add(denoiser_spec(Generation::flux1)), sizes_),
        images_(fills_ ? ImageInputs{.use = ImageInputs::Use::inpainting} : kontext_references(patch_side())) {
    const ConfigFile config = files.config("transformer/config.json");
    const int64_t features = 4 * vae_.channels();
    if (fills_ && sizes_.patch == 2 * features)
      fail("The model is FLUX.1 Canny or Depth, which Gesso does not support. Use FLUX.1 dev with a ControlNet.");
    config.require("in_channels", sizes_.patch, fills_ ? 2 * features + patch_side() * patch_side() : features,
                   "the VAE");
    config.require("out_channels", sizes_.out, features, "the VAE");
    config.require("joint_attention_dim", sizes_.text, files.config("text_encoder_2/config.json").size("d_model"),
                   "T5");
    config.require("pooled_projection_dim", sizes_.pooled,
                   files.config("text_encoder/config.json").size("hidden_size", 512), "CLIP");
    if (side == nullptr) return;
    if (fills_) fail("FLUX.1 Fill takes no ControlNet. Use FLUX.1 dev or schnell.");
    controlnet_.emplace(*side, sizes_, files, networks);
    images_ = {.use = ImageInputs::Use::control_latents};
  }

  ModelInfo info() const override {
    const std::string release = sizes_.guided ? "dev" : "schnell";
    const int64_t steps = sizes_.guided ? 28 : 4;
    const double guidance = sizes_.guided ? 3.5 : 0;
    return {.name = "FLUX.1 " + (fills_ ? "Fill" : (kontext_ ? "Kontext" : release)),
            .size_multiple = patch_side(),
            .resolution = recommended_.size("resolution", 1024),
            .timesteps = "logit_normal",
            .training_guidance = 1,
            .samplers = {"euler"},
            .sampling_steps = recommended_.size("steps", fills_ ? 50 : steps),
            .sampling_guidance = fills_ ? 30 : guidance,
            .target_presets = {{"attention", {"*.attn.*"}}},
            .metadata = {{"modelspec.architecture", "flux-1-" + release},
                         {"modelspec.implementation", "https://github.com/black-forest-labs/flux"},
                         {"ss_base_model_version", "flux1"},
                         {"ss_network_module", "networks.lora_flux"}}};
  }

  const void* extension(std::string_view name) const override {
    if (name == ImageInputs::name) return &images_;
    return name == takes_row_gaps ? this : nullptr;
  }

  std::vector<const TextEncoder*> text_encoders() const override { return {clip_.get(), t5_.get()}; }

  Posterior encode(const Tensor& pixels) const override { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const override { return vae_.decode(latents); }

  NoiseLevel noise_level(double position) const override { return parts::flow_level(position); }

  double shift(int64_t width, int64_t height) const override {
    return shift_((width / patch_side()) * (height / patch_side()));
  }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    Tensors images = images_in(given);
    for (Tensor& image : images) image = parts::fold_patches(image);
    Inputs inputs{.patches = parts::fold_patches(noisy),
                  .sigma = time,
                  .guidance = given.at("guidance"),
                  .text = given.at("text_encoder_2.hidden"),
                  .pooled = given.at("text_encoder.pooled")};
    AfterBlocks residuals;
    if (controlnet_) {
      residuals = (*controlnet_)(inputs, images.at(0));
    } else if (fills_) {
      inputs.patches =
          at::cat({inputs.patches, images.at(0), mask_patches(given.at(inpainting_mask), vae_.reduction())}, 1);
    } else {
      inputs.references = std::move(images);
    }
    return parts::unfold_patches(transformer_(inputs, residuals)).to(at::kFloat);
  }

  /// The draws are in the order of each pipeline's.
  Tensor sample(const SampleRequest& request) const override {
    const Shape shape = vae_.latent_shape(request);
    SampleRequest drawn = request;
    const auto draw_image = [&] {
      Tensor& image = drawn.prompt.at(image_name(0));
      image = image + request.prompt.at(image_deviation) * request.noise(shape);
    };
    if (controlnet_) draw_image();
    if (fills_) request.noise(shape);  // for the whole image's latents, of which the noise leaves nothing
    Tensor noise = request.noise(shape);
    if (fills_) draw_image();
    return parts::flow_euler(std::move(noise), shift(request.width, request.height),
                             1 / static_cast<double>(request.steps), request, parts::guided(*this, drawn));
  }

 private:
  /// In pixels.
  int64_t patch_side() const { return 2 * vae_.reduction(); }

  Sizes sizes_;
  bool kontext_, fills_;
  ConfigFile recommended_;  ///< defaults that a model may state for itself
  std::function<double(int64_t)> shift_;
  std::unique_ptr<TextEncoder> clip_, t5_;
  parts::Autoencoder vae_;
  Transformer transformer_;
  std::optional<ControlNet> controlnet_;
  ImageInputs images_;
};

std::unique_ptr<Model> open_flux1(ModelFiles& files, const Options& options, Networks& networks,
                                  const SideRequest* side) {
  describe_single_file(files, Generation::flux1);
  return std::make_unique<Flux1>(files, options, networks, side);
}

class Flux1Family final : public Family, public SideNetworks {
 public:
  std::string summary() const override { return "FLUX.1 dev, schnell, Kontext and Fill"; }
  std::vector<std::string> wrap_classes() const override { return block_classes(Generation::flux1); }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE"), parts::part_option("clip_l", "CLIP-L"),
            parts::part_option("t5", "T5")};
  }

  bool recognises(const ModelFiles& files) const override {
    const std::string pipeline = parts::pipeline_class(files);
    return pipeline == "FluxPipeline" || pipeline == kontext_pipeline || pipeline == "FluxFillPipeline" ||
           generation_of(files) == Generation::flux1;
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    return open_flux1(files, options, networks, nullptr);
  }

  const void* extension(std::string_view wanted) const override {
    return wanted == SideNetworks::name ? static_cast<const SideNetworks*>(this) : nullptr;
  }

  std::vector<std::string> kinds() const override { return {"controlnet"}; }
  std::string kind_of(const StoredTensors& tensors) const override {
    return ControlNet::is_in(tensors) ? kinds()[0] : "";
  }
  Start start(const std::string& /*kind*/, const std::string& tensor) const override {
    return ControlNet::start(tensor);
  }

  std::unique_ptr<Model> open_with(const SideRequest& request, ModelFiles& files, const Options& options,
                                   Networks& networks) const override {
    return open_flux1(files, options, networks, &request);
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
