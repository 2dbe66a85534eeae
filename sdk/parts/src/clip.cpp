#include <gesso/family_extensions.h>
#include <gesso/layers.h>
#include <gesso/ops.h>
#include <gesso/parts/layout.h>
#include <gesso/parts/single_file.h>
#include <gesso/parts/text_encoders.h>
#include <gesso/tokenizer.h>

#include "tokenizer_folder.h"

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

/// The releases have the prefix "text_model.", and today's transformers leaves it out.
std::optional<std::string> known_name(const std::string& stored, bool projects) {
  if (stored.ends_with("position_ids")) return std::nullopt;
  for (const char* of_a_whole_clip : {"logit_", "vision_model.", "visual_projection", "visual."}) {
    if (stored.starts_with(of_a_whole_clip)) return std::nullopt;
  }
  if (stored.starts_with("text_projection") && !projects) return std::nullopt;
  for (const char* start : {"embeddings.", "encoder.", "final_layer_norm."}) {
    if (stored.starts_with(start)) return "text_model." + stored;
  }
  return stored;
}

Layout open_clip_layout() {
  const std::string ours = "text_model.encoder.layers.#.";
  const std::string theirs = "transformer.resblocks.#.";
  std::vector<Layout::Rule> rules{{"text_model.embeddings.token_embedding", "token_embedding"},
                                  {"text_model.embeddings.position_embedding.weight", "positional_embedding"},
                                  {"text_model.final_layer_norm", "ln_final"},
                                  {"text_projection.weight", "text_projection", Original::Form::transposed},
                                  {ours + "layer_norm1", theirs + "ln_1"},
                                  {ours + "layer_norm2", theirs + "ln_2"},
                                  {ours + "self_attn.out_proj", theirs + "attn.out_proj"},
                                  {ours + "mlp.fc1", theirs + "mlp.c_fc"},
                                  {ours + "mlp.fc2", theirs + "mlp.c_proj"}};
  for (const char* part : {"q", "k", "v"}) {
    for (const char* kind : {"weight", "bias"}) {
      rules.push_back({concat(ours, "self_attn.", part, "_proj.", kind), concat(theirs, "attn.in_proj_", kind)});
    }
  }
  return Layout(std::move(rules));
}

const char* architectures(const ClipPart& part) {
  return part.projects ? R"(["CLIPTextModelWithProjection"])" : R"(["CLIPTextModel"])";
}

/// No file states the heads or the activation. Heads are 64 wide, and only OpenAI's CLIP-L has the quick GELU.
std::string infer_config(const StoredTensors& stored, const ClipPart& part) {
  const bool open_clip = stored.has("ln_final.weight");
  const StoredTensors tensors = stored.has_under("text_model.") ? stored.under("text_model.") : stored;
  const std::string tokens = open_clip ? "token_embedding.weight" : "embeddings.token_embedding.weight";
  const std::string layers = open_clip ? "transformer.resblocks." : "encoder.layers.";
  const int64_t width = tensors.size(tokens, 1);
  return json_object(
      {{"architectures", architectures(part)},
       {"model_type", "clip_text_model"},
       {"vocab_size", tensors.size(tokens)},
       {"hidden_size", width},
       {"intermediate_size", tensors.size(layers + (open_clip ? "0.mlp.c_fc.weight" : "0.mlp.fc1.weight"))},
       {"num_hidden_layers", tensors.count(layers)},
       {"num_attention_heads", std::max<int64_t>(1, width / 64)},
       {"projection_dim", stored.has("text_projection.weight") ? stored.size("text_projection.weight") : width},
       {"hidden_act", part.source.option == "clip_l" ? "quick_gelu" : "gelu"},
       {"bos_token_id", 0},
       {"eos_token_id", 2}});
}

/// A whole CLIP's config has the text half's sizes in a section, and its projection's beside that.
ConfigFile locate_text_half(const ClipPart& part, ModelFiles& files, const Options& options) {
  ConfigFile config =
      locate_part(part.source, files, options, [&](const StoredTensors& stored) { return infer_config(stored, part); });
  if (!config.has("text_config")) return config;
  const std::string name = part.source.folder + "/config.json";
  const ConfigFile half(name, config.section("text_config").dump(config.section("text_config_dict").dump()));
  files.describe(name, half.dump(json_object({{"architectures", architectures(part)},
                                              {"model_type", "clip_text_model"},
                                              {"projection_dim", config.size("projection_dim", 512)}})));
  return files.config(name);
}

struct Reading {
  int64_t skipped = 0;  ///< the last layers, which are never run
  bool pools = false;
  bool normed = false;  ///< whether the hidden state passes the final norm
};

class Clip final : public TextEncoder {
 public:
  Clip(ClipPart part, Reading reading, Tokenizer tokenizer, const Scope& root, const ConfigFile& config)
      : part_(std::move(part)),
        reading_(reading),
        tokenizer_(std::move(tokenizer)),
        sizes_(config),
        positions_count_(config.size("max_position_embeddings", 77)),
        end_token_(config.integer("eos_token_id", 49407)),
        vocabulary_(config.size("vocab_size", 49408)),
        tokens_(root / "text_model.embeddings.token_embedding", vocabulary_, sizes_.width),
        positions_(root / "text_model.embeddings.position_embedding", positions_count_, sizes_.width),
        final_norm_(used_if(reading.pools || reading.normed, root / "text_model.final_layer_norm"), sizes_.width,
                    sizes_.epsilon),
        new_tokens_{part_.source.option, tokenizer_, tokens_} {
    const Scope layers = root / "text_model.encoder.layers";
    const int64_t depth = config.size("num_hidden_layers", 12);
    const int64_t run = depth - reading.skipped;
    if (run < 0) config.reject("num_hidden_layers", concat("at least the ", reading.skipped, " that are skipped"));
    for (int64_t i = 0; i < run; ++i) blocks_.push_back((layers / i).block<EncoderLayer>("CLIPEncoderLayer", sizes_));
    for (int64_t i = run; i < depth; ++i) {
      const EncoderLayer only_declared((layers / i).unused(), sizes_);
    }
    if (part_.projects) {
      projection_.emplace(used_if(reading.pools, root / "text_projection"), sizes_.width,
                          config.size("projection_dim", 512), Bias::no);
    }
  }

  const void* extension(std::string_view name) const override {
    return name == NewTokens::name ? &new_tokens_ : nullptr;
  }
  std::string folder() const override { return part_.source.folder; }
  bool trainable() const override { return true; }
  int64_t length() const override { return part_.chunks * positions_count_; }
  Tokens tokenize(const std::string& text) const override { return tokenizer_(text, positions_count_, part_.chunks); }

  TensorMap encode(const Tensor& all_ids) const override {
    const Tensor ids = all_ids.view({-1, positions_count_});
    Tensor x = tokens_(ids) + positions_(at::arange(positions_count_, ids.options()));
    Tensor penultimate;
    for (const Block& block : blocks_) {
      penultimate = x;
      x = block({x})[0];
    }
    if (reading_.normed) x = final_norm_(x);
    if (!reading_.pools) return {{folder() + ".hidden", x.view({-1, length(), sizes_.width})}};
    // The published configs give the end token as 2, which is wrong. transformers then takes the first largest id,
    // even if that is a new token's. ComfyUI does not, and neither does this.
    const Tensor end = (end_token_ == 2 ? ids * ids.lt(vocabulary_) : ids.eq(end_token_).to(at::kInt)).argmax(1);
    const Tensor end_rows = x.gather(1, end.view({-1, 1, 1}).expand({-1, 1, sizes_.width}));
    const Tensor pooled = final_norm_(end_rows.view({-1, part_.chunks, sizes_.width}).select(1, 0));
    return {{folder() + ".hidden", penultimate.view({-1, length(), sizes_.width})},
            {folder() + ".pooled", projection_ ? (*projection_)(pooled) : pooled}};
  }

 private:
  static Scope used_if(bool used, const Scope& scope) { return used ? scope : scope.unused(); }

  ClipPart part_;
  Reading reading_;
  Tokenizer tokenizer_;
  Sizes sizes_;
  int64_t positions_count_, end_token_, vocabulary_;
  Embedding tokens_, positions_;
  LayerNorm final_norm_;
  NewTokens new_tokens_;
  std::vector<Block> blocks_;
  std::optional<Linear> projection_;
};

std::unique_ptr<TextEncoder> make_clip(const ClipPart& part, Reading reading, ModelFiles& files, const Options& options,
                                       Networks& networks) {
  const ConfigFile config = locate_text_half(part, files, options);
  NetworkSpec spec{
      .role = Role::text_encoder,
      .folder = part.source.folder,
      .adapter_prefix = part.adapter_prefix,
      .omitted_in_adapters = part.projects ? "" : "text_model.",
      .single_file_prefix = part.single_file_prefix,
      .known_name = [projects = part.projects](const std::string& stored) { return known_name(stored, projects); }};
  // One that is never written into a single file may come in either layout.
  if (part.open_clip || !part.single_file_prefix) spec.original = open_clip_layout();
  const bool large = part.source.option == "clip_l";
  // SD3's published CLIP-L has no projection, and its pipelines take the identity.
  if (large && part.projects)
    files.assume_identity(part.source.folder, "text_projection", config.size("hidden_size", 512));
  const auto folder =
      files.tokenizer(tokenizer_folder(part.source.folder),
                      {concat("stabilityai/stable-diffusion-xl-base-1.0/", large ? "tokenizer" : "tokenizer_2")});
  return std::make_unique<Clip>(part, reading, Tokenizer::clip(folder), networks.add(std::move(spec)), config);
}

}  // namespace

std::unique_ptr<TextEncoder> clip_encoder(const ClipPart& part, ModelFiles& files, const Options& options,
                                          Networks& networks) {
  return make_clip(part, {.pools = true}, files, options, networks);
}

std::unique_ptr<TextEncoder> clip_encoder_without_pooling(const ClipPart& part, ModelFiles& files,
                                                          const Options& options, Networks& networks) {
  return make_clip(part, {.skipped = 1}, files, options, networks);
}

std::unique_ptr<TextEncoder> clip_encoder_with_norm(const ClipPart& part, int64_t skipped, ModelFiles& files,
                                                    const Options& options, Networks& networks) {
  return make_clip(part, {.skipped = skipped, .normed = true}, files, options, networks);
}

}  // namespace gesso::parts
