#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace krea2 {

using gesso::Tensor;

inline constexpr const char* block_class = "Krea2TransformerBlock";
inline constexpr const char* fusion_class = "Krea2TextFusionBlock";

struct Sizes {
  explicit Sizes(const gesso::ConfigFile& config);

  struct OfBlocks {
    int64_t width, heads, shared_heads, mlp;
    double epsilon;
  };

  OfBlocks main, text;
  int64_t patch, time, text_layers;
  int64_t blocks, layerwise_blocks, refiner_blocks;
  gesso::Shape rope_axes;
  double rope_base;
};

/// An RMS norm that multiplies by 1 + its weight.
class Norm {
 public:
  Norm(const gesso::Scope& scope, const Sizes::OfBlocks& sizes);
  /// `scale` and `shift` are [B, D], or both undefined.
  Tensor operator()(const Tensor& x, const Tensor& scale = {}, const Tensor& shift = {}) const;

 private:
  gesso::Weight weight_;
  double epsilon_;
};

class Transformer {
 public:
  Transformer(const gesso::Scope& scope, const Sizes& sizes);

  /// `patches` is [B, features, rows, columns], and so is the result. `text` is [B, T, layers * features], with a
  /// `mask` [B, T] or none.
  Tensor operator()(const Tensor& patches, const Tensor& sigma, const Tensor& text, const Tensor& mask) const;

 private:
  Tensor fused_text(const Tensor& text, const Tensor& mask) const;

  Sizes sizes_;
  gesso::Linear image_in_, time_in_, time_out_, modulation_, projector_, text_in_, text_out_;
  Norm text_norm_, final_norm_;
  std::vector<gesso::Block> layerwise_, refiners_, blocks_;
  gesso::Weight final_table_;
  gesso::Linear image_out_;
};

}  // namespace krea2
