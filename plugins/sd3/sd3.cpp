// SD3 and SD3.5: how the encoders, the VAE, the denoiser and the sampler fit together.

#include <gesso/buffers.h>
#include <gesso/image_inputs.h>
#include <gesso/parts/autoencoder.h>
#include <gesso/parts/flow.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>

#include "controlnet.h"
#include "files.h"
#include "transformer.h"

namespace sd3 {
namespace {

using namespace gesso;

const std::string t5_folder = "text_encoder_3";

parts::ClipPart clip_part(const std::string& folder, const std::string& option, const std::string& adapter_prefix) {
  return {.source = {folder, option, {concat("text_encoders.", option, ".transformer.")}},
          .adapter_prefix = adapter_prefix,
          .projects = true};
}

class Sd3 final : public Model {
 public:
  Sd3(ModelFiles& files, const Options& options, Networks& networks, bool with_t5, const SideRequest* side)
      : sizes_(files.config("transformer/config.json")),
        t5_tokens_(parts::token_count(options, 256, 512)),
        shift_(parts::flow_shift(files.config("scheduler/scheduler_config.json"))),
        shifts_by_size_(files.config("scheduler/scheduler_config.json").flag("use_dynamic_shifting", false)),
        clip_l_(parts::clip_encoder(clip_part("text_encoder", "clip_l", "lora_te1"), files, options, networks)),
        clip_g_(parts::clip_encoder(clip_part("text_encoder_2", "clip_g", "lora_te2"), files, options, networks)),
        t5_(with_t5 ? parts::t5_encoder({t5_folder, t5_tokens_}, files, options, networks) : nullptr),
        vae_({.scaling = 1.5305, .shift = 0.0609, .single_file_prefix = "first_stage_model."}, files, options,
             networks),
        transformer_(networks.add(denoiser_spec(sizes_.depth)), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    const auto projection = [&](const std::string& folder) {
      return files.config(folder + "/config.json").size("projection_dim", 512);
    };
    config.require("in_channels", sizes_.channels, vae_.channels(), "the VAE");
    config.require("pooled_projection_dim", sizes_.pooled, projection("text_encoder") + projection("text_encoder_2"),
                   "the two CLIPs");
    if (t5_)
      config.require("joint_attention_dim", sizes_.text, files.config(t5_folder + "/config.json").size("d_model"),
                     "T5");
    if (side != nullptr) controlnet_.emplace(*side, sizes_, files, networks);
  }

  ModelInfo info() const override {
    const bool large = sizes_.normed_heads && sizes_.dual.empty();
    const bool medium = sizes_.normed_heads && !large;
    const std::string version = concat(sizes_.normed_heads ? "3-5" : "3", large ? "-large" : "-medium");
    return {
        .name = concat(sizes_.normed_heads ? "SD3.5" : "SD3", large ? " large" : " medium", t5_ ? "" : " without T5"),
        .size_multiple = patch_side(),
        .timesteps = "logit_normal",
        .samplers = {"euler"},
        .sampling_steps = medium ? 40 : 28,
        .sampling_guidance = medium ? 4.5 : (large ? 3.5 : 7),
        .uses_negative_prompt = true,
        .default_negative_prompt = "",
        .target_presets = {{"attention", {"*.attn*.*"}}},
        .metadata = {{"modelspec.architecture", "stable-diffusion-" + version},
                     {"modelspec.implementation", "https://github.com/Stability-AI/generative-models"},
                     {"ss_base_model_version", "sd3"},
                     {"ss_network_module", "networks.lora_sd3"}}};
  }

  const void* extension(std::string_view name) const override {
    if (name == ImageInputs::name && controlnet_) return &control_image_;
    return name == takes_row_gaps ? this : nullptr;
  }

  std::vector<const TextEncoder*> text_encoders() const override {
    std::vector<const TextEncoder*> encoders{clip_l_.get(), clip_g_.get()};
    if (t5_) encoders.push_back(t5_.get());
    return encoders;
  }

  Posterior encode(const Tensor& pixels) const override { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const override { return vae_.decode(latents); }

  NoiseLevel noise_level(double position) const override { return parts::flow_level(position); }

  double shift(int64_t width, int64_t height) const override {
    return shift_((width / patch_side()) * (height / patch_side()));
  }

  /// The CLIPs' rows lie side by side and are padded to T5's width. T5's rows follow them, as zeros if it is left out.
  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    const auto both = [&](const std::string& output) {
      return at::cat({given.at("text_encoder." + output), given.at("text_encoder_2." + output)}, -1);
    };
    const Tensor clip = both("hidden");
    const Tensor t5 = t5_ ? given.at(t5_folder + ".hidden") : clip.new_zeros({clip.size(0), t5_tokens_, sizes_.text});
    const Tensor text = at::cat({at::constant_pad_nd(clip, {0, sizes_.text - clip.size(2)}), t5}, 1);
    const Inputs inputs{.latents = noisy, .sigma = time, .text = text, .pooled = both("pooled")};
    return transformer_(inputs, controlnet_ ? (*controlnet_)(inputs, given.at(image_name(0))) : Tensors())
        .to(at::kFloat);
  }

  Tensor sample(const SampleRequest& request) const override {
    // diffusers ends on the lowest training sigma, to which a fixed shift has been applied once already.
    const double shifted = shift(request.width, request.height);
    const double before = shifts_by_size_ ? 1 : shifted;
    return parts::flow_euler(request.noise(vae_.latent_shape(request)), shifted, before / (999 + before), request,
                             parts::guided(*this, request));
  }

 private:
  int64_t patch_side() const { return 2 * vae_.reduction(); }

  Sizes sizes_;
  int64_t t5_tokens_;
  std::function<double(int64_t)> shift_;
  bool shifts_by_size_;
  std::unique_ptr<TextEncoder> clip_l_, clip_g_, t5_;
  parts::Autoencoder vae_;
  Transformer transformer_;
  std::optional<ControlNet> controlnet_;
  ImageInputs control_image_{.use = ImageInputs::Use::control_latents};
};

std::unique_ptr<Model> open_sd3(ModelFiles& files, const Options& options, Networks& networks,
                                const SideRequest* side) {
  const bool* chosen = options.find<bool>("use_t5");
  if (chosen != nullptr && !*chosen && options.find<std::string>("t5") != nullptr) {
    fail("model.t5 names a file, but model.use_t5 is false. Keep one.");
  }
  const bool with_t5 = chosen != nullptr ? *chosen : parts::has_part(parts::t5_source(t5_folder), files, options);
  describe_single_file(files, with_t5);
  return std::make_unique<Sd3>(files, options, networks, with_t5, side);
}

class Sd3Family final : public Family, public SideNetworks {
 public:
  std::string summary() const override { return "SD3 medium, and SD3.5 medium and large"; }
  std::vector<std::string> wrap_classes() const override { return {joint_block_class}; }

  std::vector<Exclusion> exclusions() const override {
    return {{patch_embed_class,
             "Nearly all of it is a position table that is never trained, and each rank reads its own part of that"}};
  }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE"),
            parts::part_option("clip_l", "CLIP-L"),
            parts::part_option("clip_g", "CLIP-G"),
            parts::part_option("t5", "T5"),
            {.name = "use_t5",
             .type = OptionType::boolean,
             .help = "With false, zeros stand in for T5; if unset, it is used when it is there"}};
  }

  bool recognises(const ModelFiles& files) const override {
    return parts::pipeline_class(files) == "StableDiffusion3Pipeline" || is_single_file(files);
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    return open_sd3(files, options, networks, nullptr);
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
    return open_sd3(files, options, networks, &request);
  }

  TextFiles miniature() const override {
    constexpr auto transformer = R"({"num_layers": 3, "dual_attention_layers": [0], "num_attention_heads": 2,
      "attention_head_dim": 16, "qk_norm": "rms_norm", "in_channels": 4, "joint_attention_dim": 32,
      "pooled_projection_dim": 24, "pos_embed_max_size": 12})";
    return parts::Miniature("StableDiffusion3Pipeline")
        .add("transformer/config.json", transformer)
        .add("scheduler/scheduler_config.json", R"({"shift": 3})")
        .add_clip("text_encoder", 8)
        .add_clip("text_encoder_2", 16)
        .add_t5(t5_folder, 32)
        .add_vae(4)
        .files();
  }
};

}  // namespace
}  // namespace sd3

GESSO_PLUGIN("sd3", GESSO_VERSION, "family:sd3") { registry.add("sd3", std::make_unique<sd3::Sd3Family>()); }
