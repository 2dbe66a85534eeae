#include "text.h"

#include <gesso/family_extensions.h>
#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/text_encoders.h>

#include "files.h"

namespace anima {

using namespace gesso;

namespace {

constexpr double epsilon = 1e-6;

struct ConditionerSizes {
  explicit ConditionerSizes(const ConfigFile& config)
      : source(config.size("source_dim", 1024)),
        width(config.size("model_dim", 1024)),
        heads(config.size("num_attention_heads", 16)),
        mlp(static_cast<int64_t>(static_cast<double>(width) * config.number("mlp_ratio", 4))) {
    if (config.size("target_dim", 1024) != width) config.reject("target_dim", "it to equal model_dim");
    if (width % (2 * heads) != 0) config.reject("num_attention_heads", "a divisor of half of model_dim");
  }

  int64_t source, width, heads, mlp;
};

struct Attention {
  Attention(const Scope& scope, const ConditionerSizes& s, int64_t context)
      : heads(s.heads),
        q(scope / "q_proj", s.width, s.width, Bias::no),
        k(scope / "k_proj", context, s.width, Bias::no),
        v(scope / "v_proj", context, s.width, Bias::no),
        out(scope / "o_proj", s.width, s.width, Bias::no),
        q_norm(scope / "q_norm", s.width / s.heads, epsilon),
        k_norm(scope / "k_norm", s.width / s.heads, epsilon) {}

  /// Both sides are numbered from 0, and have as many rows.
  Tensor operator()(const Tensor& x, const Tensor& context, const Tensor& rotation, const Tensor& mask) const {
    return out(ops::run(ops::Attention{.q = ops::turn_halves(q_norm(ops::split_heads(q(x), heads)), rotation),
                                       .k = ops::turn_halves(k_norm(ops::split_heads(k(context), heads)), rotation),
                                       .v = ops::split_heads(v(context), heads),
                                       .mask = mask.unsqueeze(1).unsqueeze(1)}));
  }

  int64_t heads;
  Linear q, k, v, out;
  RmsNorm q_norm, k_norm;
};

struct ConditionerBlock {
  ConditionerBlock(const Scope& scope, const ConditionerSizes& s)
      : self_norm(scope / "norm_self_attn", s.width, epsilon),
        cross_norm(scope / "norm_cross_attn", s.width, epsilon),
        mlp_norm(scope / "norm_mlp", s.width, epsilon),
        self(scope / "self_attn", s, s.width),
        cross(scope / "cross_attn", s, s.source),
        mlp_in(scope / "mlp.0", s.width, s.mlp),
        mlp_out(scope / "mlp.2", s.mlp, s.width) {}

  Tensors operator()(const Tensors& inputs) const {
    const auto [given, source, rotation, mask, source_mask] = unpack<5>(inputs);
    const Tensor normed = self_norm(given);
    Tensor x = given + self(normed, normed, rotation, mask);
    x = x + cross(cross_norm(x), source, rotation, source_mask);
    return {x + mlp_out(ops::activate(mlp_in(mlp_norm(x)), ops::Activation::gelu))};
  }

  RmsNorm self_norm, cross_norm, mlp_norm;
  Attention self, cross;
  Linear mlp_in, mlp_out;
};

/// Its ids are Qwen's and T5's in turn, with -1 after the shorter run.
class ConditionedText final : public TextEncoder, Unpadded {
 public:
  ConditionedText(std::unique_ptr<TextEncoder> qwen, Tokenizer t5, const Scope& scope, const ConfigFile& config)
      : qwen_(std::move(qwen)),
        t5_(std::move(t5)),
        sizes_(config),
        filled_rows_(config.size("min_sequence_length", 512)),
        tokens_(scope / "embed", config.size("target_vocab_size", 32128), sizes_.width),
        out_(scope / "out_proj", sizes_.width, sizes_.width),
        norm_(scope / "norm", sizes_.width, epsilon) {
    for (int64_t i = 0; i < config.size("num_layers", 6); ++i)
      blocks_.push_back((scope / "blocks" / i).block<ConditionerBlock>("AnimaTextConditionerBlock", sizes_));
  }

  const void* extension(std::string_view wanted) const override {
    if (wanted == second_network) return conditioner_folder;
    return wanted == Unpadded::name ? static_cast<const Unpadded*>(this) : nullptr;
  }

  std::string folder() const override { return qwen_->folder(); }
  bool trainable() const override { return false; }
  int64_t length() const override { return qwen_->length(); }
  int64_t most_ids() const override { return 2 * length(); }
  int64_t row_multiple() const override { return filled_rows_; }

  int64_t rows(const Tokens& tokens) const override {
    int64_t count = 0;
    for (size_t i = 1; i < tokens.ids.size(); i += 2) count += tokens.ids[i] >= 0 ? 1 : 0;
    return count;
  }

  Tokens tokenize(const std::string& text) const override {
    const std::array runs{qwen_->tokenize(text), t5_.unpadded(text, length())};
    Tokens both{.ids = Shape(2 * std::max(runs[0].ids.size(), runs[1].ids.size()), -1),
                .cut = runs[0].cut || runs[1].cut};
    for (size_t side = 0; side < 2; ++side) {
      for (size_t i = 0; i < runs[side].ids.size(); ++i) both.ids[2 * i + side] = runs[side].ids[i];
    }
    return both;
  }

  TensorMap encode(const Tensor& ids) const override {
    const auto [qwen_ids, t5_ids] = unpack<2>(ids.unflatten(1, {-1, 2}).unbind(2));
    const Tensor positions = at::arange(t5_ids.size(1), ids.options());
    const Tensor rotation = parts::halves_table({positions}, {sizes_.width / sizes_.heads}, 10000);
    const std::string name = folder() + ".hidden";
    // An empty prompt has none of Qwen's tokens, and attends to one row of zeros.
    const Tensor source = qwen_->encode(qwen_ids).at(name) * qwen_ids.ge(0).unsqueeze(2);
    const Tensor source_mask = qwen_ids.ge(0) + positions.eq(0);

    Tensor x = tokens_(t5_ids.clamp_min(0));
    for (const Block& block : blocks_) x = block({x, source, rotation, t5_ids.ge(0), source_mask})[0];
    return {{name, norm_(out_(x))}};
  }

 private:
  std::unique_ptr<TextEncoder> qwen_;
  Tokenizer t5_;
  ConditionerSizes sizes_;
  int64_t filled_rows_;
  Embedding tokens_;
  Linear out_;
  RmsNorm norm_;
  std::vector<Block> blocks_;
};

}  // namespace

std::unique_ptr<TextEncoder> text_encoder(ModelFiles& files, const Options& options, Networks& networks) {
  const ConfigFile config = files.config(concat(conditioner_folder, "/config.json"));
  const int64_t most = config.size("min_sequence_length", 512);
  auto qwen = parts::qwen_encoder({.prefix = "",
                                   .length = parts::token_count(options, most, most),
                                   .tokenizer_on_hub = concat(hub_id, "/tokenizer"),
                                   .adapter_prefix = "lora_te"},
                                  files, options, networks);
  auto text = std::make_unique<ConditionedText>(
      std::move(qwen), Tokenizer::t5(files.tokenizer("t5_tokenizer", {concat(hub_id, "/t5_tokenizer")})),
      networks.add(conditioner_spec()), config);
  config.require("source_dim", config.size("source_dim", 1024), parts::qwen_width(files), "the text encoder");
  return text;
}

}  // namespace anima
