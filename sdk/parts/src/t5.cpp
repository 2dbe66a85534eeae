#include <gesso/family_extensions.h>
#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/single_file.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/tokenizer.h>

#include <cmath>

#include "tokenizer_folder.h"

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

std::optional<std::string> known_name(const std::string& stored) {
  if (stored.starts_with("decoder.") || stored.starts_with("lm_head.")) return std::nullopt;
  return stored == "encoder.embed_tokens.weight" ? "shared.weight" : stored;
}

const std::string bias_table = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias";

std::string infer_config(const StoredTensors& stored) {
  const std::string tokens = stored.has("shared.weight") ? "shared.weight" : "encoder.embed_tokens.weight";
  const int64_t heads = stored.size(bias_table + ".weight", 1);
  return json_object({{"architectures", R"(["T5EncoderModel"])"},
                      {"model_type", "t5"},
                      {"feed_forward_proj", "gated-gelu"},
                      {"vocab_size", stored.size(tokens)},
                      {"d_model", stored.size(tokens, 1)},
                      {"d_ff", stored.size("encoder.block.0.layer.1.DenseReluDense.wi_0.weight")},
                      {"d_kv", stored.size("encoder.block.0.layer.0.SelfAttention.q.weight") / heads},
                      {"num_heads", heads},
                      {"num_layers", stored.count("encoder.block.")},
                      {"relative_attention_num_buckets", stored.size(bias_table + ".weight")}});
}

class T5 final : public TextEncoder {
 public:
  T5(T5Part part, const Tokenizer& tokenizer, const Scope& scope, const ConfigFile& config)
      : part_(std::move(part)),
        tokenizer_(part_.lowercases ? tokenizer.lowercasing() : tokenizer),
        pad_(config.integer("pad_token_id", 0)),
        sizes_(config),
        tokens_(scope / "shared", config.size("vocab_size"), sizes_.width),
        bias_(scope / bias_table, sizes_.buckets, sizes_.heads),
        final_norm_(scope / "encoder.final_layer_norm", sizes_.width, sizes_.epsilon),
        new_tokens_{"t5xxl", tokenizer_, tokens_} {
    for (int64_t i = 0; i < config.size("num_layers"); ++i) {
      blocks_.push_back((scope / "encoder.block" / i).block<EncoderBlock>("T5Block", sizes_));
    }
  }

  const void* extension(std::string_view name) const override {
    return name == NewTokens::name ? &new_tokens_ : nullptr;
  }
  std::string folder() const override { return part_.folder; }
  bool trainable() const override { return false; }
  int64_t length() const override { return part_.length; }
  Tokens tokenize(const std::string& text) const override { return tokenizer_(text, length()); }

  TensorMap encode(const Tensor& ids) const override {
    TensorMap outputs;
    Tensor bias = bias_(distance_buckets(length(), sizes_)).permute({2, 0, 1}).unsqueeze(0).contiguous();
    if (part_.masks_padding) {
      const Tensor is_text = outputs[folder() + ".mask"] = ids.ne(pad_);
      bias = at::where(is_text.view({-1, 1, 1, length()}), bias, at::full({}, -INFINITY, bias.options()));
    }
    Tensor x = tokens_(ids);
    for (const Block& block : blocks_) x = block({x, bias})[0];
    outputs[folder() + ".hidden"] = final_norm_(x);
    return outputs;
  }

 private:
  T5Part part_;
  Tokenizer tokenizer_;
  int64_t pad_;
  Sizes sizes_;
  Embedding tokens_, bias_;
  RmsNorm final_norm_;
  NewTokens new_tokens_;
  std::vector<Block> blocks_;
};

}  // namespace

PartSource t5_source(const std::string& folder) {
  return {.folder = folder, .option = "t5", .prefixes = {"text_encoders.t5xxl.transformer."}};
}

std::unique_ptr<TextEncoder> t5_encoder(const T5Part& part, ModelFiles& files, const Options& options,
                                        Networks& networks) {
  const ConfigFile config = locate_part(t5_source(part.folder), files, options, infer_config);
  const auto tokenizer = files.tokenizer(tokenizer_folder(part.folder),
                                         {"black-forest-labs/FLUX.1-dev/tokenizer_2", "google/t5-v1_1-xxl"});
  const Scope scope = networks.add(
      {.role = Role::text_encoder, .folder = part.folder, .adapter_prefix = "lora_te3", .known_name = known_name});
  return std::make_unique<T5>(part, Tokenizer::t5(tokenizer), scope, config);
}

}  // namespace gesso::parts
