// PixArt-Sigma (Chen et al., 2024), from a diffusers folder: a transformer over 2x2 patches of SDXL's latents, with
// cross-attention to T5. Weights have diffusers' names. Nothing here knows of adapters, offloading or sharding.

#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/autoencoder.h>
#include <gesso/parts/ddpm.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/miniature.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/plugin.h>

namespace {

using namespace gesso;

constexpr const char* block_class = "BasicTransformerBlock";
constexpr int64_t time_features = 256;

struct Sizes {
  explicit Sizes(const ConfigFile& config)
      : heads(config.size("num_attention_heads", 16)),
        width(heads * config.size("attention_head_dim", 72)),
        depth(config.size("num_layers", 28)),
        channels(config.size("in_channels", 4)),
        outputs(config.size("out_channels", 8)),
        text(config.size("caption_channels")),
        side(config.size("sample_size", 128)),
        stretch(config.size("interpolation_scale", std::max<int64_t>(side / 64, 1))) {
    // A setting that would silently give other pictures is refused.
    if (config.size("patch_size", 2) != 2) config.reject("patch_size", "2");
    if (config.number("norm_eps", 1e-6) != 1e-6) config.reject("norm_eps", "1e-6");
    if (config.text("activation_fn", "gelu-approximate") != "gelu-approximate")
      config.reject("activation_fn", "gelu-approximate");
    if (config.flag("use_additional_conditions", side == 128))
      config.reject("use_additional_conditions", "false (PixArt-alpha's size conditions are not supported)");
  }

  int64_t heads, width, depth, channels, outputs, text;
  int64_t side;  ///< of the latents that it was made for
  int64_t stretch;
};

/// Two linear layers with a GELU between them.
struct Mlp {
  Mlp(const Scope& first, const Scope& second, int64_t in, int64_t hidden, int64_t out)
      : widen(first, in, hidden), narrow(second, hidden, out) {}

  Tensor operator()(const Tensor& x) const { return narrow(ops::activate(widen(x), ops::Activation::gelu_tanh)); }

  Linear widen, narrow;
};

struct Attention {
  Attention(const Scope& scope, const Sizes& s)
      : heads(s.heads),
        q(scope / "to_q", s.width, s.width),
        k(scope / "to_k", s.width, s.width),
        v(scope / "to_v", s.width, s.width),
        out(scope / "to_out.0", s.width, s.width) {}

  Tensor operator()(const Tensor& x, const Tensor& context, const Tensor& mask = {}) const {
    const auto split = [&](const Tensor& features) { return ops::split_heads(features, heads); };
    return out(
        ops::run(ops::Attention{.q = split(q(x)), .k = split(k(context)), .v = split(v(context)), .mask = mask}));
  }

  int64_t heads;
  Linear q, k, v, out;
};

/// The host may run a body again in backward, so every tensor but its own weights comes through `inputs`.
struct TransformerBlock {
  TransformerBlock(const Scope& scope, const Sizes& s)
      : offsets(scope.weight("scale_shift_table", {6, s.width})),
        self(scope / "attn1", s),
        cross(scope / "attn2", s),
        mlp(scope / "ff.net.0.proj", scope / "ff.net.2", s.width, 4 * s.width, s.width) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [image, text, mask, modulation] = unpack<4>(inputs);
    const auto [shift, scale, gate, mlp_shift, mlp_scale, mlp_gate] = unpack<6>((modulation + offsets.get()).unbind(1));
    const Tensor normed = ops::norm_modulate(image, shift, scale);
    Tensor x = ops::gated_residual(image, gate, self(normed, normed));
    x = x + cross(x, text, mask);
    return {ops::gated_residual(x, mlp_gate, mlp(ops::norm_modulate(x, mlp_shift, mlp_scale)))};
  }

  Weight offsets;  ///< all blocks share one modulation, and each adds its own to it
  Attention self, cross;
  Mlp mlp;
};

class Transformer {
 public:
  Transformer(const Scope& scope, const Sizes& s)
      : sizes_(s),
        image_in_(scope / "pos_embed.proj", s.channels, s.width, {.size = 2, .stride = 2, .padding = 0}),
        text_in_(scope / "caption_projection.linear_1", scope / "caption_projection.linear_2", s.text, s.width,
                 s.width),
        time_in_(parts::embedder(scope / "adaln_single.emb.timestep_embedder", time_features, s.width)),
        modulation_(scope / "adaln_single.linear", s.width, 6 * s.width),
        final_offsets_(scope.weight("scale_shift_table", {2, s.width})),
        image_out_(scope / "proj_out", s.width, 4 * s.outputs) {
    for (int64_t i = 0; i < s.depth; ++i)
      blocks_.push_back((scope / "transformer_blocks" / i).block<TransformerBlock>(block_class, s));
  }

  /// The noise in `latents`. The model's other outputs, a variance, are left out, as diffusers' samplers do.
  Tensor operator()(const Tensor& latents, const Tensor& time, const Tensor& words, const Tensor& is_text) const {
    const Tensor patches = image_in_(latents).permute({0, 2, 3, 1});
    const int64_t rows = patches.size(1);
    const int64_t columns = patches.size(2);
    Tensor x = (patches + positions(rows, columns, latents.options())).to(patches.dtype()).flatten(1, 2).contiguous();

    const Tensor vec = time_in_(parts::sinusoids(time, time_features));
    const Tensor modulation = modulation_(at::silu(vec)).unflatten(1, {6, -1});
    const Tensor text = text_in_(words);
    const Tensor mask = is_text.unsqueeze(1).unsqueeze(1);
    for (const Block& block : blocks_) x = block({x, text, mask, modulation})[0];

    const auto [shift, scale] = unpack<2>((vec.unsqueeze(1) + final_offsets_.get()).unbind(1));
    return image_out_(ops::norm_modulate(x, shift, scale))
        .view({-1, rows, columns, 2, 2, sizes_.outputs})
        .narrow(5, 0, sizes_.channels)
        .permute({0, 5, 1, 3, 2, 4})
        .reshape(latents.sizes());
  }

 private:
  /// [rows, columns, width]: the column's sines and cosines, then the row's. Any image spans the same range.
  Tensor positions(int64_t rows, int64_t columns, const at::TensorOptions& options) const {
    const auto along = [&](int64_t count) {
      const Tensor places = at::arange(count, options) * (sizes_.side / 2) / (count * sizes_.stretch);
      const auto [cosines, sines] = unpack<2>(parts::sinusoids(places, sizes_.width / 2).chunk(2, 1));
      return at::cat({sines, cosines}, 1);
    };
    return at::cat({along(columns).expand({rows, -1, -1}), along(rows).unsqueeze(1).expand({-1, columns, -1})}, 2);
  }

  Sizes sizes_;
  Conv2d image_in_;
  Mlp text_in_;
  std::function<Tensor(const Tensor&)> time_in_;
  Linear modulation_;
  Weight final_offsets_;
  Linear image_out_;
  std::vector<Block> blocks_;
};

/// Joins the SDK's T5, VAE and noise process to the transformer.
class PixArt final : public Model {
 public:
  PixArt(ModelFiles& files, const Options& options, Networks& networks)
      : sizes_(files.config("transformer/config.json")),
        process_(files.config("scheduler/scheduler_config.json")),
        t5_(parts::t5_encoder({.folder = "text_encoder",
                               .length = parts::token_count(options, 300, 300),
                               .masks_padding = true,
                               .lowercases = true},
                              files, options, networks)),
        vae_({.scaling = 0.13025}, files, options, networks),
        transformer_(networks.add({.folder = "transformer", .adapter_prefix = "lora_transformer"}), sizes_) {
    const ConfigFile config = files.config("transformer/config.json");
    config.require("in_channels", sizes_.channels, vae_.channels(), "the VAE");
    config.require("caption_channels", sizes_.text, files.config("text_encoder/config.json").size("d_model"), "T5");
  }

  ModelInfo info() const override {
    return {.name = "PixArt-Sigma",
            .size_multiple = 2 * vae_.reduction(),
            .resolution = sizes_.side * vae_.reduction(),
            .samplers = process_.samplers(),
            .sampling_steps = 20,
            .sampling_guidance = 4.5,
            .uses_negative_prompt = true,
            .default_negative_prompt = "",
            .target_presets = {{"attention", {"*.attn?.*"}}},
            .metadata = {{"modelspec.architecture", "pixart-sigma"}}};
  }

  std::vector<const TextEncoder*> text_encoders() const override { return {t5_.get()}; }

  Posterior encode(const Tensor& pixels) const override { return vae_.encode(pixels); }
  Tensor decode(const Tensor& latents) const override { return vae_.decode(latents); }

  NoiseLevel noise_level(double position) const override { return process_.level(position); }
  double shift(int64_t /*width*/, int64_t /*height*/) const override { return 1; }

  Tensor predict(const Tensor& noisy, const Tensor& time, const Conditioning& given) const override {
    return transformer_(noisy, time, given.at("text_encoder.hidden"), given.at("text_encoder.mask")).to(at::kFloat);
  }

  Tensor sample(const SampleRequest& request) const override {
    return process_.sample(request.noise(vae_.latent_shape(request)), request, parts::guided(*this, request));
  }

 private:
  Sizes sizes_;
  parts::Ddpm process_;
  std::unique_ptr<TextEncoder> t5_;
  parts::Autoencoder vae_;
  Transformer transformer_;
};

class PixArtFamily final : public Family {
 public:
  std::string summary() const override { return "PixArt-Sigma, from a diffusers folder"; }
  std::vector<std::string> wrap_classes() const override { return {block_class}; }
  std::vector<Exclusion> exclusions() const override { return {}; }

  std::vector<Option> options() const override {
    return {parts::part_option("vae", "the VAE"), parts::part_option("t5", "T5")};
  }

  bool recognises(const ModelFiles& files) const override {
    return parts::pipeline_class(files) == "PixArtSigmaPipeline";
  }

  std::unique_ptr<Model> open(ModelFiles& files, const Options& options, Networks& networks) const override {
    return std::make_unique<PixArt>(files, options, networks);
  }

  TextFiles miniature() const override {
    constexpr auto transformer = R"({"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16,
      "caption_channels": 24, "sample_size": 16})";
    return parts::Miniature("PixArtSigmaPipeline")
        .add("transformer/config.json", transformer)
        .add("scheduler/scheduler_config.json", R"({"_class_name": "DPMSolverMultistepScheduler"})")
        .add_t5("text_encoder", 24)
        .add_vae(4)
        .files();
  }
};

}  // namespace

GESSO_PLUGIN("pixart", "1.0.0", "family:pixart") { registry.add("pixart", std::make_unique<PixArtFamily>()); }
