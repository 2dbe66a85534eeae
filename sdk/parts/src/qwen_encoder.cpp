// Qwen models as text encoders that pad nothing. They are causal, so the ids after a text do not change its rows.

#include <gesso/family_extensions.h>

#include "language_layers.h"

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
  PartSource source{"text_encoder", "llm"};
  for (const char* name : {"qwen3_06b", "qwen3_4b", "qwen3vl_4b", "qwen25_7b"})
    source.prefixes.push_back(concat("text_encoders.", name, ".transformer."));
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

int64_t qwen_width(const ModelFiles& files) {
  const ConfigFile config = files.config("text_encoder/config.json");
  return (config.has("text_config") ? config.section("text_config") : config).size("hidden_size");
}

}  // namespace gesso::parts
