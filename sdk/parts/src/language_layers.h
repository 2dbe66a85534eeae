#pragma once

#include <gesso/layers.h>
#include <gesso/parts/text_encoders.h>

/// The decoder-only language models that serve as text encoders. They differ in the norms and biases of q, k and v, and
/// in their tensors' prefix.
namespace gesso::parts {

enum class Decoder : uint8_t { mistral, qwen3, qwen3_vl, qwen2_vl };

/// Finds the model's files, and gives the config of its text half.
ConfigFile locate_decoder(Decoder kind, const PartSource& source, ModelFiles& files, const Options& options);
/// The same, for a caller that has its `part_tensors` already.
ConfigFile locate_decoder(Decoder kind, std::optional<StoredTensors> tensors, const PartSource& source,
                          ModelFiles& files, const Options& options);

class LanguageLayers {
 public:
  struct Reading {
    Decoder kind;
    std::string folder;
    std::string prefix;  ///< of the declared names, with its dot
    Shape taps;          ///< if empty, the last layer is read after the final norm
    std::string adapter_prefix;
    bool with_tower = false;  ///< whether the network takes the tensors under "visual."
  };

  /// Adds a network, without the layers after the last tap.
  LanguageLayers(const Reading& reading, const ConfigFile& config, Networks& networks);

  /// [B, T, taps * D]. Without a `mask` attention is causal. `attends` [B, T, 1] may turn it off for some tokens.
  Tensor operator()(const Tensor& ids, const Tensor& mask = {}, const Tensor& attends = {}) const;

  /// Its two halves, for a caller with rows and positions of its own.
  Tensor embed(const Tensor& ids) const { return (*tokens_)(ids); }
  Tensor read(Tensor x, const Tensor& rotation, const Tensor& mask = {}, const Tensor& attends = {}) const;
  /// The table for positions [..., T].
  Tensor rotation(const Tensor& positions) const;

  const Scope& root() const { return *root_; }
  int64_t head_width() const { return head_width_; }

 private:
  std::optional<Scope> root_;
  Shape taps_;
  int64_t head_width_;
  double rope_base_;
  std::optional<Embedding> tokens_;
  std::vector<Block> blocks_;
  std::optional<RmsNorm> final_norm_;
};

}  // namespace gesso::parts
