#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/clip.h>

namespace gesso::parts {
namespace {

struct Sizes {
  explicit Sizes(const ConfigFile& config)
      : width(config.size("hidden_size", 512)),
        hidden(config.size("intermediate_size", 2048)),
        heads(config.size("num_attention_heads", 8)),
        epsilon(config.number("layer_norm_eps", 1e-5)) {
    const std::string name = config.text("hidden_act", "quick_gelu");
    if (name != "quick_gelu" && name != "gelu") config.reject("hidden_act", "quick_gelu or gelu");
    if (width % heads != 0) config.reject("num_attention_heads", "a divisor of hidden_size");
    activation = name == "gelu" ? ops::Activation::gelu : ops::Activation::quick_gelu;
  }

  int64_t width, hidden, heads;
  double epsilon;
  ops::Activation activation;
};

struct EncoderLayer {
  EncoderLayer(const Scope& scope, const Sizes& s)
      : sizes(s),
        norm1(scope / "layer_norm1", s.width, s.epsilon),
        norm2(scope / "layer_norm2", s.width, s.epsilon),
        q(scope / "self_attn.q_proj", s.width, s.width),
        k(scope / "self_attn.k_proj", s.width, s.width),
        v(scope / "self_attn.v_proj", s.width, s.width),
        out(scope / "self_attn.out_proj", s.width, s.width),
        fc1(scope / "mlp.fc1", s.width, s.hidden),
        fc2(scope / "mlp.fc2", s.hidden, s.width) {}

  Tensors operator()(const Tensors& inputs) const {
    const Tensor normed = norm1(inputs[0]);
    const auto heads = [&](const Linear& projection) { return ops::split_heads(projection(normed), sizes.heads); };
    const Tensor x =
        inputs[0] + out(ops::run(ops::Attention{.q = heads(q), .k = heads(k), .v = heads(v), .causal = true}));
    return {x + fc2(ops::activate(fc1(norm2(x)), sizes.activation))};
  }

  Sizes sizes;
  LayerNorm norm1, norm2;
  Linear q, k, v, out, fc1, fc2;
};

/// The releases have the prefix, and today's transformers leaves it out.
std::optional<std::string> declared_name(const std::string& stored) {
  if (stored.ends_with("position_ids") || stored == "text_projection.weight") return std::nullopt;
  return stored.starts_with("text_model.") ? stored : "text_model." + stored;
}

}  // namespace

struct Clip::Layers {
  Layers(const Scope& scope, const ConfigFile& config, const Sizes& sizes)
      : length(config.size("max_position_embeddings", 77)),
        end_token(config.integer("eos_token_id", 49407)),
        tokens(scope / "embeddings.token_embedding", config.size("vocab_size", 49408), sizes.width),
        positions(scope / "embeddings.position_embedding", length, sizes.width),
        final_norm(scope / "final_layer_norm", sizes.width, sizes.epsilon) {
    for (int64_t i = 0; i < config.size("num_hidden_layers", 12); ++i) {
      blocks.push_back((scope / "encoder.layers" / i).block<EncoderLayer>("CLIPEncoderLayer", sizes));
    }
  }

  int64_t length, end_token;
  Embedding tokens, positions;
  LayerNorm final_norm;
  std::vector<Block> blocks;
};

Clip::Clip(const ModelFiles& files, const std::string& folder, const std::string& adapter_prefix, Networks& networks) {
  const ConfigFile config = files.config(folder + "/config.json");
  const Scope root = networks.add(
      {.role = Role::text_encoder, .folder = folder, .adapter_prefix = adapter_prefix, .declared_name = declared_name});
  layers_ = std::make_shared<const Layers>(root / "text_model", config, Sizes(config));
}

int64_t Clip::length() const { return layers_->length; }

Clip::Output Clip::operator()(const Tensor& ids) const {
  Tensor x = layers_->tokens(ids) + layers_->positions(at::arange(ids.size(1), ids.options()));
  Tensor penultimate;
  for (const Block& block : layers_->blocks) {
    penultimate = x;
    x = block({x})[0];
  }
  // The published configs give the end token as 2, which is wrong. transformers then takes the first largest id.
  const Tensor end = (layers_->end_token == 2 ? ids : ids.eq(layers_->end_token).to(at::kInt)).argmax(1);
  const Tensor end_rows = x.gather(1, end.view({-1, 1, 1}).expand({-1, 1, x.size(2)})).squeeze(1);
  return {.penultimate = penultimate, .pooled = layers_->final_norm(end_rows)};
}

}  // namespace gesso::parts
