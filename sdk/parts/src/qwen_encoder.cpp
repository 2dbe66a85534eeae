// Qwen models as text encoders that pad nothing. They are causal, so the ids after a text do not change its rows.

#include <gesso/family_extensions.h>
#include <gesso/parts/qwen_vl.h>

#include <numeric>

#include "language_layers.h"
#include "part_tensors.h"

namespace gesso::parts {
namespace {

class QwenEncoder final : public TextEncoder, Unpadded {
 public:
  QwenEncoder(QwenPart part, Tokenizer tokenizer, LanguageLayers layers)
      : part_(std::move(part)), tokenizer_(std::move(tokenizer)), layers_(std::move(layers)) {}

  const void* extension(std::string_view wanted) const override {
    return wanted == Unpadded::name ? static_cast<const Unpadded*>(this) : nullptr;
  }

  std::string folder() const override { return "text_encoder"; }
  bool trainable() const override { return false; }
  int64_t length() const override { return part_.length; }
  int64_t most_ids() const override { return part_.length + part_.dropped_rows; }
  int64_t rows(const Tokens& tokens) const override { return std::ssize(tokens.ids) - part_.dropped_rows; }
  int64_t row_multiple() const override { return part_.row_multiple; }

  Tokens tokenize(const std::string& text) const override {
    const Shape end = part_.keeps_after ? tokenizer_.unpadded(part_.after, most_ids()).ids : Shape();
    Tokens tokens =
        tokenizer_.unpadded(part_.before + text + (part_.keeps_after ? "" : part_.after), most_ids() - std::ssize(end));
    tokens.ids.insert(tokens.ids.end(), end.begin(), end.end());
    if (part_.dropped_rows > 0 && rows(tokens) <= 0)
      fail("The model's tokenizer is not Qwen's: its template has too few tokens. Check model.tokenizers.");
    return tokens;
  }

  TensorMap encode(const Tensor& ids) const override {
    TensorMap outputs{{"text_encoder.hidden", layers_(ids.clamp_min(0)).slice(1, part_.dropped_rows)}};
    if (part_.row_multiple > 1) outputs["text_encoder.real"] = ids.ge(0).slice(1, part_.dropped_rows);
    return outputs;
  }

 private:
  QwenPart part_;
  Tokenizer tokenizer_;
  LanguageLayers layers_;
};

PartSource qwen_source() {
  PartSource source{"text_encoder", "llm"};
  for (const char* name : {"qwen3_06b", "qwen3_4b", "qwen3vl_4b", "qwen25_7b"})
    source.prefixes.push_back(concat("text_encoders.", name, ".transformer."));
  return source;
}

/// How many of a head's angles follow the time, the row and the column.
Shape rotation_sections(const ConfigFile& config, int64_t head_width) {
  const ConfigFile rope = config.section(config.has("rope_parameters") ? "rope_parameters" : "rope_scaling");
  Shape sections = rope.sizes("mrope_section", {16, 24, 24});
  if (sections.size() != 3 || 2 * std::reduce(sections.begin(), sections.end()) != head_width)
    rope.reject("mrope_section", concat("3 numbers that add up to half of a head's width, ", head_width / 2));
  return sections;
}

}  // namespace

QwenPart with_describing_template(QwenPart part) {
  part.before =
      "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
      "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n";
  part.after = "<|im_end|>\n<|im_start|>assistant\n";
  part.dropped_rows = 34;
  return part;
}

std::unique_ptr<TextEncoder> qwen_encoder(const QwenPart& part, ModelFiles& files, const Options& options,
                                          Networks& networks) {
  const PartSource source = qwen_source();
  const Decoder kind =
      std::array{Decoder::qwen3, Decoder::qwen3_vl, Decoder::qwen2_vl}.at(static_cast<size_t>(part.kind));
  const ConfigFile config = locate_decoder(kind, source, files, options);
  Shape taps = part.taps;
  for (int64_t& tap : taps) tap += tap < 0 ? config.size("num_hidden_layers") : 0;
  if (!taps.empty() && taps[0] <= 0) config.reject("num_hidden_layers", "more");
  const LanguageLayers layers({kind, source.folder, part.prefix, taps, part.adapter_prefix}, config, networks);
  return std::make_unique<QwenEncoder>(
      part, Tokenizer::byte_level(files.tokenizer("tokenizer", {part.tokenizer_on_hub})), layers);
}

QwenVl qwen_vl(ModelFiles& files, const Options& options, Networks& networks) {
  const PartSource source = qwen_source();
  std::optional<StoredTensors> stored = part_tensors(source, files, options);
  const ConfigFile config = locate_decoder(Decoder::qwen2_vl, stored, source, files, options);
  const LanguageLayers layers(
      {.kind = Decoder::qwen2_vl, .folder = source.folder, .prefix = "model.", .with_tower = true}, config, networks);
  const Shape sections = rotation_sections(config, layers.head_width());
  const auto read = [=](const Tensor& rows, const Tensor& positions) {
    Tensors runs = layers.rotation(positions).unflatten(-1, {2, -1}).split_with_sizes(sections, -1);
    for (int64_t axis = 0; axis < 3; ++axis) runs[axis] = runs[axis][axis];
    return layers.read(rows, at::cat(runs, -1).flatten(-2));
  };
  if (stored) stored = stored->under(stored->has_under("visual.") ? "visual." : "model.visual.");
  return {.tower = layers.root() / "visual",
          .tower_tensors = std::move(stored),
          .embed = [=](const Tensor& ids) { return layers.embed(ids); },
          .read = read};
}

int64_t qwen_width(const ModelFiles& files) {
  const ConfigFile config = files.config("text_encoder/config.json");
  return (config.has("text_config") ? config.section("text_config") : config).size("hidden_size");
}

}  // namespace gesso::parts
