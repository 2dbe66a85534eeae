#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/t5.h>

#include <cmath>

namespace gesso::parts {
namespace {

struct Sizes {
  explicit Sizes(const ConfigFile& config)
      : width(config.size("d_model")),
        hidden(config.size("d_ff")),
        heads(config.size("num_heads")),
        inner(heads * config.size("d_kv")),
        buckets(config.size("relative_attention_num_buckets", 32)),
        reach(config.size("relative_attention_max_distance", 128)),
        epsilon(config.number("layer_norm_epsilon", 1e-6)) {
    if (config.text("feed_forward_proj", "relu") != "gated-gelu")
      config.reject("feed_forward_proj", "gated-gelu (T5 1.1)");
  }

  int64_t width, hidden, heads, inner, buckets, reach;
  double epsilon;
};

struct EncoderBlock {
  EncoderBlock(const Scope& scope, const Sizes& s)
      : heads(s.heads),
        norm1(scope / "layer.0.layer_norm", s.width, s.epsilon),
        norm2(scope / "layer.1.layer_norm", s.width, s.epsilon),
        q(scope / "layer.0.SelfAttention.q", s.width, s.inner, Bias::no),
        k(scope / "layer.0.SelfAttention.k", s.width, s.inner, Bias::no),
        v(scope / "layer.0.SelfAttention.v", s.width, s.inner, Bias::no),
        out(scope / "layer.0.SelfAttention.o", s.inner, s.width, Bias::no),
        gate(scope / "layer.1.DenseReluDense.wi_0", s.width, s.hidden, Bias::no),
        up(scope / "layer.1.DenseReluDense.wi_1", s.width, s.hidden, Bias::no),
        down(scope / "layer.1.DenseReluDense.wo", s.hidden, s.width, Bias::no) {}

  /// Takes the tokens and the position bias.
  Tensors operator()(const Tensors& inputs) const {
    Tensor normed = norm1(inputs[0]);
    const auto split = [&](const Linear& projection) { return ops::split_heads(projection(normed), heads); };
    const Tensor x =
        inputs[0] +
        out(ops::run(ops::Attention{.q = split(q), .k = split(k), .v = split(v), .mask = inputs[1], .scale = 1}));
    normed = norm2(x);
    return {x + down(ops::run(ops::GatedActivation{
                    .gate = gate(normed), .x = up(normed), .activation = ops::Activation::gelu_tanh}))};
  }

  int64_t heads;
  RmsNorm norm1, norm2;
  Linear q, k, v, out, gate, up, down;
};

/// [T, T] rows of the bias table, on the host. Half of the rows are for keys that come after the query. In each half,
/// near distances have a row each and far ones share rows logarithmically.
Tensor distance_buckets(int64_t length, const Sizes& sizes) {
  const int64_t half = sizes.buckets / 2;
  const int64_t near = half / 2;
  const Tensor positions = at::arange(length, at::kLong);
  const Tensor offset = positions.unsqueeze(0) - positions.unsqueeze(1);
  const Tensor distance = offset.abs();
  // In fp32 and in this order, because distances such as 16 and 64 lie exactly on a bucket's edge.
  const Tensor share = at::log(distance.clamp_min(near).to(at::kFloat) / near) /
                       std::log(static_cast<double>(sizes.reach) / static_cast<double>(near));
  const Tensor far = (near + (share * (half - near)).to(at::kLong)).clamp_max(half - 1);
  return offset.gt(0) * half + at::where(distance < near, distance, far);
}

std::optional<std::string> declared_name(const std::string& stored) {
  if (stored.starts_with("decoder.") || stored.starts_with("lm_head.")) return std::nullopt;
  return stored == "encoder.embed_tokens.weight" ? "shared.weight" : stored;
}

}  // namespace

struct T5::Layers {
  Layers(const Scope& scope, const ConfigFile& config)
      : sizes(config),
        tokens(scope / "shared", config.size("vocab_size"), sizes.width),
        bias(scope / "encoder.block.0.layer.0.SelfAttention.relative_attention_bias", sizes.buckets, sizes.heads),
        final_norm(scope / "encoder.final_layer_norm", sizes.width, sizes.epsilon) {
    for (int64_t i = 0; i < config.size("num_layers"); ++i) {
      blocks.push_back((scope / "encoder.block" / i).block<EncoderBlock>("T5Block", sizes));
    }
  }

  Sizes sizes;
  Embedding tokens, bias;
  RmsNorm final_norm;
  std::vector<Block> blocks;
};

T5::T5(const ModelFiles& files, const std::string& folder, const std::string& adapter_prefix, Networks& networks)
    : layers_(std::make_shared<const Layers>(networks.add({.role = Role::text_encoder,
                                                           .folder = folder,
                                                           .adapter_prefix = adapter_prefix,
                                                           .declared_name = declared_name}),
                                             files.config(folder + "/config.json"))) {}

Tensor T5::operator()(const Tensor& ids) const {
  const Tensor bias =
      layers_->bias(distance_buckets(ids.size(1), layers_->sizes)).permute({2, 0, 1}).unsqueeze(0).contiguous();
  Tensor x = layers_->tokens(ids);
  for (const Block& block : layers_->blocks) x = block({x, bias})[0];
  return layers_->final_norm(x);
}

}  // namespace gesso::parts
