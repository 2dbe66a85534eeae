// Qwen3 and Mistral as text encoders. They differ in Qwen3's norms of q and k, and in their tensors' prefix.

#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/tokenizer.h>

#include "tokenizer_folder.h"

namespace gesso::parts {
namespace {

struct Sizes {
  Sizes(const ConfigFile& config, bool mistral)
      : width(config.size("hidden_size")),
        hidden(config.size("intermediate_size")),
        heads(config.size("num_attention_heads")),
        shared_heads(config.size("num_key_value_heads", heads)),
        head_width(config.size("head_dim", 128)),
        epsilon(config.number("rms_norm_eps", 1e-6)),
        rope_base((config.has("rope_parameters") ? config.section("rope_parameters") : config).number("rope_theta")),
        normed_heads(!mistral) {
    if (heads % shared_heads != 0) config.reject("num_key_value_heads", "a divisor of num_attention_heads");
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      if (config.section(key).text("rope_type", "default") != "default")
        config.reject(key, "the default rotary embedding");
    }
  }

  int64_t width, hidden, heads, shared_heads, head_width;
  double epsilon, rope_base;
  bool normed_heads;
};

/// Feature i turns with feature i + D / 2.
Tensor rotate_halves(const Tensor& x, const Tensor& rotation) {
  const auto [first, second] = unpack<2>(x.chunk(2, -1));
  const auto [cos, sin] = unpack<2>(rotation.unsqueeze(1).unflatten(-1, {-1, 2}).unbind(-1));
  return at::cat({first * cos - second * sin, second * cos + first * sin}, -1).to(x.scalar_type());
}

struct DecoderLayer {
  DecoderLayer(const Scope& scope, const Sizes& s)
      : head_width(s.head_width),
        norm1(scope / "input_layernorm", s.width, s.epsilon),
        norm2(scope / "post_attention_layernorm", s.width, s.epsilon),
        q(scope / "self_attn.q_proj", s.width, s.heads * s.head_width, Bias::no),
        k(scope / "self_attn.k_proj", s.width, s.shared_heads * s.head_width, Bias::no),
        v(scope / "self_attn.v_proj", s.width, s.shared_heads * s.head_width, Bias::no),
        out(scope / "self_attn.o_proj", s.heads * s.head_width, s.width, Bias::no),
        gate(scope / "mlp.gate_proj", s.width, s.hidden, Bias::no),
        up(scope / "mlp.up_proj", s.width, s.hidden, Bias::no),
        down(scope / "mlp.down_proj", s.hidden, s.width, Bias::no) {
    if (!s.normed_heads) return;
    q_norm.emplace(scope / "self_attn.q_norm", s.head_width, s.epsilon);
    k_norm.emplace(scope / "self_attn.k_norm", s.head_width, s.epsilon);
  }

  Tensors operator()(const Tensors& inputs) const {
    const Tensor& rotation = inputs[1];
    Tensor normed = norm1(inputs[0]);
    const auto heads = [&](const Linear& projection) { return projection(normed).unflatten(-1, {-1, head_width}); };
    const auto turned = [&](const Tensor& x, const std::optional<RmsNorm>& norm) {
      return rotate_halves(norm ? (*norm)(x) : x, rotation);
    };
    const Tensor attended = ops::run(
        ops::Attention{.q = turned(heads(q), q_norm), .k = turned(heads(k), k_norm), .v = heads(v), .mask = inputs[2]});
    const Tensor x = inputs[0] + out(attended * inputs[3]);
    normed = norm2(x);
    return {x + down(ops::run(ops::GatedActivation{.gate = gate(normed), .x = up(normed)}))};
  }

  int64_t head_width;
  RmsNorm norm1, norm2;
  Linear q, k, v, out, gate, up, down;
  std::optional<RmsNorm> q_norm, k_norm;
};

std::string declared_prefix(const LanguageModelPart& part) { return part.mistral ? "language_model.model" : "model"; }

/// The prefix differs between the releases, transformers' versions and ComfyUI's files.
std::string_view without_prefix(std::string_view name) {
  for (const std::string_view prefix : {"language_model.model.", "model.language_model.", "model."}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

std::optional<std::string> known_name(const std::string& stored, const LanguageModelPart& part) {
  const std::string name(without_prefix(stored));
  for (const char* unused :
       {"lm_head.", "language_model.lm_head.", "norm.", "vision_tower.", "multi_modal_projector.", "tekken_model"}) {
    if (name.starts_with(unused)) return std::nullopt;
  }
  if (name.starts_with("layers.") && std::strtoll(&name[name.find('.') + 1], nullptr, 10) >= part.taps.back())
    return std::nullopt;
  return declared_prefix(part) + "." + name;
}

std::string infer_config(const StoredTensors& stored, const LanguageModelPart& part) {
  StoredTensors tensors{.files = stored.files};
  for (const auto& [name, shape] : stored.shapes) tensors.shapes[std::string(without_prefix(name))] = shape;
  const int64_t head_width = part.mistral ? 128 : tensors.size("layers.0.self_attn.q_norm.weight");
  std::string text =
      json_object({{"model_type", part.mistral ? "mistral" : "qwen3"},
                   {"vocab_size", tensors.size("embed_tokens.weight")},
                   {"hidden_size", tensors.size("embed_tokens.weight", 1)},
                   {"intermediate_size", tensors.size("layers.0.mlp.up_proj.weight")},
                   {"num_hidden_layers", tensors.count("layers.")},
                   {"head_dim", head_width},
                   {"num_attention_heads", tensors.size("layers.0.self_attn.q_proj.weight") / head_width},
                   {"num_key_value_heads", tensors.size("layers.0.self_attn.k_proj.weight") / head_width},
                   {"rms_norm_eps", part.mistral ? 1e-5 : 1e-6},
                   {"rope_theta", part.mistral ? 1e9 : 1e6},
                   {"sliding_window", {}},
                   {"tie_word_embeddings", true}});
  return part.mistral ? json_object({{"model_type", "mistral3"}, {"text_config", text}}) : text;
}

class LanguageModel final : public TextEncoder {
 public:
  LanguageModel(LanguageModelPart part, Tokenizer tokenizer, const Scope& scope, const ConfigFile& config)
      : part_(std::move(part)),
        tokenizer_(std::move(tokenizer)),
        sizes_(config, part_.mistral),
        tokens_(scope / "embed_tokens", config.size("vocab_size"), sizes_.width) {
    if (config.size("num_hidden_layers") < part_.taps.back())
      config.reject("num_hidden_layers", concat("at least ", part_.taps.back()));
    for (int64_t i = 0; i < part_.taps.back(); ++i) {
      blocks_.push_back((scope / "layers" / i)
                            .block<DecoderLayer>(part_.mistral ? "MistralDecoderLayer" : "Qwen3DecoderLayer", sizes_));
    }
  }

  std::string folder() const override { return part_.source.folder; }
  bool trainable() const override { return false; }
  int64_t length() const override { return part_.length; }
  Tokens tokenize(const std::string& text) const override {
    return tokenizer_(part_.chat_template(text), part_.length);
  }

  TensorMap encode(const Tensor& ids) const override {
    // Padding is the run of pad tokens at either end. A plan has no tokenizer, and needs only shapes.
    const Tensor real = ids.ne(ids.is_meta() ? 0 : tokenizer_.pad()).to(at::kLong);
    const Tensor so_far = real.cumsum(1);
    const Tensor started = so_far.gt(0);
    const Tensor is_text = started * (so_far - real).lt(real.sum(1, true));

    // Padding on the left may attend to nothing. Its attention is then zero, as in transformers' SDPA; it is given
    // itself as a key only so that no kernel divides by zero.
    const Tensor positions = at::arange(part_.length, ids.options());
    const Tensor earlier = positions.unsqueeze(0).le(positions.unsqueeze(1));
    const Tensor itself = positions.unsqueeze(0).eq(positions.unsqueeze(1));
    const Tensor mask = at::where(started.unsqueeze(2), earlier * is_text.unsqueeze(1), itself).unsqueeze(1);
    const Tensor rotation = rotation_table({positions}, {sizes_.head_width}, sizes_.rope_base);

    Tensor x = tokens_(ids);
    Tensors read;
    for (int64_t i = 0; i < std::ssize(blocks_); ++i) {
      x = blocks_[i]({x, rotation, mask, started.unsqueeze(2)})[0];
      if (std::ranges::count(part_.taps, i + 1) > 0) read.push_back(x);
    }
    return {{folder() + ".hidden", at::cat(read, -1)}};
  }

 private:
  LanguageModelPart part_;
  Tokenizer tokenizer_;
  Sizes sizes_;
  Embedding tokens_;
  std::vector<Block> blocks_;
};

}  // namespace

std::unique_ptr<TextEncoder> language_model_encoder(const LanguageModelPart& part, ModelFiles& files,
                                                    const Options& options, Networks& networks) {
  const ConfigFile config =
      locate_part(part.source, files, options, [&](const StoredTensors& stored) { return infer_config(stored, part); });
  const Scope root = networks.add(
      {.role = Role::text_encoder, .folder = part.source.folder, .known_name = [part](const std::string& stored) {
         return known_name(stored, part);
       }});
  const auto tokenizer =
      Tokenizer::byte_level(files.tokenizer(tokenizer_folder(part.source.folder), part.tokenizer_on_hub));
  return std::make_unique<LanguageModel>(part, part.mistral ? tokenizer.padding_left() : tokenizer,
                                         root / declared_prefix(part),
                                         config.has("text_config") ? config.section("text_config") : config);
}

}  // namespace gesso::parts
