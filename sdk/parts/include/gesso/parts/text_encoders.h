#pragma once

#include <gesso/family.h>
#include <gesso/parts/single_file.h>

/// Each function finds an encoder's files, and adds a network for it, so call it during `Family::open`. The model must
/// keep the result. An encoder's outputs are named after its folder, which starts with "text_encoder".
namespace gesso::parts {

struct ClipPart {
  PartSource source;  ///< its option is "clip_l" or "clip_g"
  std::string adapter_prefix;
  std::optional<std::string> single_file_prefix;
  bool projects = false;   ///< whether the pooled vector goes through text_projection
  bool open_clip = false;  ///< whether its original layout is OpenCLIP's
  int64_t chunks = 1;      ///< longer text is encoded in this many runs of 77 tokens, which are then joined
};

/// Gives FOLDER.hidden [B, T, D], the input of the last layer, and FOLDER.pooled [B, D], the first end token's row
/// after the final norm.
std::unique_ptr<TextEncoder> clip_encoder(const ClipPart& part, ModelFiles& files, const Options& options,
                                          Networks& networks);

/// Gives only FOLDER.hidden, so the last layer is never run. Since SDK 1.1.
std::unique_ptr<TextEncoder> clip_encoder_without_pooling(const ClipPart& part, ModelFiles& files,
                                                          const Options& options, Networks& networks);

/// Gives only FOLDER.hidden: the result of all layers but the last `skipped`, after the final norm. Since SDK 1.1.
std::unique_ptr<TextEncoder> clip_encoder_with_norm(const ClipPart& part, int64_t skipped, ModelFiles& files,
                                                    const Options& options, Networks& networks);

PartSource t5_source(const std::string& folder);

struct T5Part {
  std::string folder;
  int64_t length = 512;
  bool masks_padding = false;  ///< whether tokens ignore the padding; FLUX.1's and SD3's attend to it
  bool lowercases = false;
};

/// T5 1.1. Gives FOLDER.hidden [B, T, D], and if it masks the padding FOLDER.mask [B, T], which is true for text.
std::unique_ptr<TextEncoder> t5_encoder(const T5Part& part, ModelFiles& files, const Options& options,
                                        Networks& networks);

struct LanguageModelPart {
  PartSource source;
  bool mistral = false;  ///< Mistral 3, or else Qwen3
  int64_t length = 512;
  Shape taps;  ///< the numbers of layers after which the hidden state is read; later layers are never loaded
  std::vector<std::string> tokenizer_on_hub;
  std::function<std::string(const std::string&)> chat_template;
};

/// Gives FOLDER.hidden [B, T, taps * D].
std::unique_ptr<TextEncoder> language_model_encoder(const LanguageModelPart& part, ModelFiles& files,
                                                    const Options& options, Networks& networks);

/// A Qwen model in the folder "text_encoder", or in the file that `model.llm` names. Since SDK 1.1.
struct QwenPart {
  enum class Kind : uint8_t { qwen3, qwen3_vl, qwen2_5_vl };

  Kind kind = Kind::qwen3;
  std::string prefix = "model.";  ///< of its tensors in the folder
  int64_t length = 512;
  /// The numbers of layers after which it is read, or if negative those left out. Without any, the final norm's result.
  Shape taps;
  std::string tokenizer_on_hub;
  std::string before, after;  ///< the template around the text
  int64_t dropped_rows = 0;   ///< at the start
  bool keeps_after = false;   ///< whether a long text is cut before the template's end, and not with it
  int64_t row_multiple = 1;
  std::string adapter_prefix;
};

/// With the system prompt and the dropped rows of Qwen-Image, which Krea 2 has too.
QwenPart with_describing_template(QwenPart part);

/// It is `Unpadded`. Gives text_encoder.hidden [B, T, taps * D], and if rows are filled to a multiple
/// text_encoder.real [B, T], which is true for the others.
std::unique_ptr<TextEncoder> qwen_encoder(const QwenPart& part, ModelFiles& files, const Options& options,
                                          Networks& networks);

/// The width of a layer of that encoder, once it has been found.
int64_t qwen_width(const ModelFiles& files);

/// `model.max_tokens`, or else `fallback`. More than `most` is an `Error`.
int64_t token_count(const Options& options, int64_t fallback, int64_t most);

}  // namespace gesso::parts
