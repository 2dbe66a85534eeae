#include "language_layers.h"

#include <gesso/log.h>
#include <gesso/ops.h>
#include <gesso/parts/embeddings.h>

#include "part_tensors.h"

namespace gesso::parts {
namespace {

struct Sizes {
  Sizes(const ConfigFile& config, Decoder kind)
      : width(config.size("hidden_size")),
        hidden(config.size("intermediate_size")),
        heads(config.size("num_attention_heads")),
        shared_heads(config.size("num_key_value_heads", heads)),
        head_width(config.size("head_dim", kind == Decoder::qwen2_vl ? width / heads : 128)),
        epsilon(config.number("rms_norm_eps", 1e-6)),
        rope_base((config.has("rope_parameters") ? config.section("rope_parameters") : config).number("rope_theta")),
        normed_heads(kind == Decoder::qwen3 || kind == Decoder::qwen3_vl),
        bias(kind == Decoder::qwen2_vl ? Bias::yes : Bias::no) {
    if (heads % shared_heads != 0) config.reject("num_key_value_heads", "a divisor of num_attention_heads");
    // On text alone, the three axes of a vision model's positions are equal.
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      const std::string type = config.section(key).text("rope_type", "default");
      if (type != "default" && type != "mrope") config.reject(key, "the default rotary embedding");
    }
  }

  int64_t width, hidden, heads, shared_heads, head_width;
  double epsilon, rope_base;
  bool normed_heads;
  Bias bias;
};

struct DecoderLayer {
  DecoderLayer(const Scope& scope, const Sizes& s)
      : head_width(s.head_width),
        norm1(scope / "input_layernorm", s.width, s.epsilon),
        norm2(scope / "post_attention_layernorm", s.width, s.epsilon),
        q(scope / "self_attn.q_proj", s.width, s.heads * s.head_width, s.bias),
        k(scope / "self_attn.k_proj", s.width, s.shared_heads * s.head_width, s.bias),
        v(scope / "self_attn.v_proj", s.width, s.shared_heads * s.head_width, s.bias),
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
      return ops::turn_halves(norm ? (*norm)(x) : x, rotation);
    };
    const Tensor attended = ops::run(ops::Attention{.q = turned(heads(q), q_norm),
                                                    .k = turned(heads(k), k_norm),
                                                    .v = heads(v),
                                                    .mask = inputs[2],
                                                    .causal = !inputs[2].defined()});
    const Tensor x = inputs[0] + out(inputs[3].defined() ? attended * inputs[3] : attended);
    normed = norm2(x);
    return {x + down(ops::run(ops::GatedActivation{.gate = gate(normed), .x = up(normed)}))};
  }

  int64_t head_width;
  RmsNorm norm1, norm2;
  Linear q, k, v, out, gate, up, down;
  std::optional<RmsNorm> q_norm, k_norm;
};

/// The prefix differs between the releases, transformers' versions and ComfyUI's files.
std::string_view without_prefix(std::string_view name) {
  for (const std::string_view prefix :
       {"language_model.model.", "model.language_model.", "language_model.", "model."}) {
    if (name.starts_with(prefix)) return name.substr(prefix.size());
  }
  return name;
}

std::optional<std::string> known_name(const std::string& stored, const LanguageLayers::Reading& reading) {
  std::string name(without_prefix(stored));
  if (reading.with_tower && name.starts_with("visual.")) return name;
  for (const char* unused : {"lm_head.", "visual.", "vision_tower.", "multi_modal_projector.", "tekken_model"}) {
    if (name.starts_with(unused)) return std::nullopt;
  }
  if (reading.taps.empty()) return reading.prefix + name;
  const bool is_later =
      name.starts_with("layers.") && std::strtoll(&name[name.find('.') + 1], nullptr, 10) >= reading.taps.back();
  return is_later || name.starts_with("norm.") ? std::nullopt : std::optional(reading.prefix + name);
}

std::string infer_config(const StoredTensors& stored, Decoder kind) {
  StoredTensors tensors{.files = stored.files};
  for (const auto& [name, shape] : stored.shapes) tensors.shapes[std::string(without_prefix(name))] = shape;
  const bool mistral = kind == Decoder::mistral;
  const int64_t head_width =
      mistral || kind == Decoder::qwen2_vl ? 128 : tensors.size("layers.0.self_attn.q_norm.weight");
  const std::string type = std::array{"mistral", "qwen3", "qwen3_vl", "qwen2_5_vl"}.at(static_cast<size_t>(kind));
  std::vector<std::pair<std::string, Value>> fields{
      {"model_type", type.ends_with("vl") ? type + "_text" : type},
      {"vocab_size", tensors.size("embed_tokens.weight")},
      {"hidden_size", tensors.size("embed_tokens.weight", 1)},
      {"intermediate_size", tensors.size("layers.0.mlp.up_proj.weight")},
      {"num_hidden_layers", tensors.count("layers.")},
      {"head_dim", head_width},
      {"num_attention_heads", tensors.size("layers.0.self_attn.q_proj.weight") / head_width},
      {"num_key_value_heads", tensors.size("layers.0.self_attn.k_proj.weight") / head_width},
      {"rms_norm_eps", mistral ? 1e-5 : 1e-6},
      {"rope_theta", mistral ? 1e9 : (kind == Decoder::qwen3_vl ? 5e6 : 1e6)},
      {"sliding_window", {}},
      {"tie_word_embeddings", true}};
  if (kind == Decoder::qwen3) return json_object(fields);
  if (kind == Decoder::qwen2_vl)
    fields.emplace_back("rope_scaling", R"({"rope_type": "default", "mrope_section": [16, 24, 24]})");
  return json_object({{"model_type", mistral ? "mistral3" : type}, {"text_config", json_object(fields)}});
}

/// Qwen3 and Qwen3-VL have the same shapes, and so only the vision tower tells them apart. A GGUF file never holds one.
void warn_of_the_other_qwen3(const StoredTensors& stored, Decoder kind, const std::string& option) {
  if ((kind != Decoder::qwen3 && kind != Decoder::qwen3_vl) || stored.files.at(0).extension() == ".gguf") return;
  const bool sees = stored.has_under("visual.") || stored.has_under("model.visual.");
  if (sees == (kind == Decoder::qwen3_vl)) return;
  log::warn(concat(stored.files[0].string(),
                   sees ? " has a vision tower, so it is Qwen3-VL, and this model was trained with Qwen3"
                        : " has no vision tower, so it may be Qwen3, and this model was trained with Qwen3-VL",
                   ". The denoiser would misread the other one's text. Check model.", option, "."));
}

}  // namespace

ConfigFile locate_decoder(Decoder kind, const PartSource& source, ModelFiles& files, const Options& options) {
  return locate_decoder(kind, part_tensors(source, files, options), source, files, options);
}

ConfigFile locate_decoder(Decoder kind, std::optional<StoredTensors> tensors, const PartSource& source,
                          ModelFiles& files, const Options& options) {
  if (tensors) warn_of_the_other_qwen3(*tensors, kind, source.option);
  const ConfigFile config = locate_tensors(std::move(tensors), source, files, options,
                                           [&](const StoredTensors& stored) { return infer_config(stored, kind); });
  return config.has("text_config") ? config.section("text_config") : config;
}

LanguageLayers::LanguageLayers(const Reading& reading, const ConfigFile& config, Networks& networks)
    : taps_(reading.taps) {
  const Sizes sizes(config, reading.kind);
  head_width_ = sizes.head_width;
  rope_base_ = sizes.rope_base;
  const int64_t all = config.size("num_hidden_layers");
  const int64_t depth = taps_.empty() ? all : taps_.back();
  if (all < depth) config.reject("num_hidden_layers", concat("at least ", depth));

  const Scope& root = root_.emplace(
      networks.add({.role = Role::text_encoder,
                    .folder = reading.folder,
                    .adapter_prefix = reading.adapter_prefix,
                    .known_name = [reading](const std::string& stored) { return known_name(stored, reading); }}));
  tokens_.emplace(root / (reading.prefix + "embed_tokens"), config.size("vocab_size"), sizes.width);
  const char* name = reading.kind == Decoder::mistral ? "MistralDecoderLayer" : "Qwen3DecoderLayer";
  for (int64_t i = 0; i < depth; ++i)
    blocks_.push_back((root / (reading.prefix + "layers") / i).block<DecoderLayer>(name, sizes));
  if (taps_.empty()) final_norm_.emplace(root / (reading.prefix + "norm"), sizes.width, sizes.epsilon);
}

Tensor LanguageLayers::operator()(const Tensor& ids, const Tensor& mask, const Tensor& attends) const {
  const Tensor table = rotation(at::arange(ids.size(1), ids.options()));
  return read(embed(ids), table, mask, attends);
}

Tensor LanguageLayers::rotation(const Tensor& positions) const {
  return halves_table({positions}, {head_width_}, rope_base_);
}

Tensor LanguageLayers::read(Tensor x, const Tensor& rotation, const Tensor& mask, const Tensor& attends) const {
  Tensors tapped;
  for (int64_t i = 0; i < std::ssize(blocks_); ++i) {
    x = blocks_[i]({x, rotation, mask, attends})[0];
    if (std::ranges::count(taps_, i + 1) > 0) tapped.push_back(x);
  }
  return final_norm_ ? (*final_norm_)(x) : at::cat(tapped, -1);
}

}  // namespace gesso::parts
