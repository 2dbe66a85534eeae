// Qwen3 and Mistral as text encoders whose padding the denoiser reads too.

#include "language_layers.h"
#include "tokenizer_folder.h"

namespace gesso::parts {
namespace {

class LanguageModel final : public TextEncoder {
 public:
  LanguageModel(LanguageModelPart part, Tokenizer tokenizer, LanguageLayers layers)
      : part_(std::move(part)), tokenizer_(std::move(tokenizer)), layers_(std::move(layers)) {}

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
    return {{folder() + ".hidden", layers_(ids, mask, started.unsqueeze(2))}};
  }

 private:
  LanguageModelPart part_;
  Tokenizer tokenizer_;
  LanguageLayers layers_;
};

}  // namespace

std::unique_ptr<TextEncoder> language_model_encoder(const LanguageModelPart& part, ModelFiles& files,
                                                    const Options& options, Networks& networks) {
  const Decoder kind = part.mistral ? Decoder::mistral : Decoder::qwen3;
  const LanguageLayers layers({kind, part.source.folder, part.mistral ? "language_model.model." : "model.", part.taps},
                              locate_decoder(kind, part.source, files, options), networks);
  const auto tokenizer =
      Tokenizer::byte_level(files.tokenizer(tokenizer_folder(part.source.folder), part.tokenizer_on_hub));
  return std::make_unique<LanguageModel>(part, part.mistral ? tokenizer.padding_left() : tokenizer, layers);
}

}  // namespace gesso::parts
