#pragma once

#include <gesso/layers.h>
#include <gesso/tokenizer.h>

#include <string_view>

/// What a family, its model or an encoder may answer to `Extensible::extension`. All are since SDK 1.1.
namespace gesso {

/// Of a frozen `TextEncoder` whose denoiser ignores padding, so that the host caches and trains on real tokens only.
///
/// `tokenize` pads nothing, and `length` is the most rows that a text gives. `encode` gets ids [B, any], in which -1
/// follows the shorter texts. Its outputs are [B, T, ...], with names that start with "FOLDER.", and the host keeps
/// each text's own rows. It pads a micro-batch with zeros, and only if its texts differ in length does it add
/// "FOLDER.mask" [B, T], which is false there.
class GESSO_API Unpadded {
 public:
  static constexpr std::string_view name = "gesso.unpadded/1";
  virtual ~Unpadded() = default;

  /// Neither this nor `row_multiple` may need the tokenizer's files.
  virtual int64_t most_ids() const = 0;
  virtual int64_t rows(const Tokens& tokens) const = 0;
  /// Zeros fill each text to a multiple of this. They are not cached, and count as its own rows.
  virtual int64_t row_multiple() const = 0;
};

/// Of a frozen `TextEncoder`: a `const char*`, the folder of a second network that `encode` uses.
inline constexpr std::string_view second_network = "gesso.second-network/1";

/// Of a `TextEncoder` that can be taught words. The host adds them to the tokenizer, with ids past the table's end, and
/// gives the table their rows. It trains those only if the encoder is `trainable`.
struct NewTokens {
  static constexpr std::string_view name = "gesso.new-tokens/1";

  std::string key;  ///< of the rows in an embedding's file, such as "clip_l"
  Tokenizer tokenizer;
  Embedding table;
};

/// How an exported adapter names the denoiser's layers.
enum class AdapterPaths : uint8_t {
  by_form,   ///< kohya's form has the original layout's paths, and diffusers' form the declared ones
  declared,  ///< in both forms
  original,  ///< in both forms; diffusers' has them after "diffusion_model."
};

/// Of a `Model`: a `const AdapterPaths*`.
inline constexpr std::string_view adapter_paths = "gesso.adapter-paths/1";

/// Of a `Family`: a `const double*`, the share of an optimizer's default learning rate that suits its models.
inline constexpr std::string_view default_rate_share = "gesso.default-rate-share/1";

}  // namespace gesso
