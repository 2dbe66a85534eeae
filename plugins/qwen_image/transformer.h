#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace qwen_image {

using gesso::Tensor;
using gesso::Tensors;

inline constexpr const char* block_class = "QwenImageTransformerBlock";
/// A layer's two modulations are a third of its weights, and read only the timestep. So they are a block of their own.
inline constexpr const char* modulation_class = "QwenImageModulation";

struct Sizes {
  explicit Sizes(const gesso::ConfigFile& config);

  int64_t heads, head_width, width, layers;
  int64_t patch, text;  ///< the features of each input
  gesso::Shape rope_axes;
  bool references_at_zero;  ///< whether their tokens are modulated with the timestep 0
};

class Transformer {
 public:
  Transformer(const gesso::Scope& scope, const Sizes& sizes);

  /// `images` are the target and then its references, each [B, features, rows, columns]. The result is like the target.
  /// `text` has a `mask` [B, T], or none.
  Tensor operator()(const Tensors& images, const Tensor& sigma, const Tensor& text, const Tensor& mask) const;

 private:
  struct Layer {
    gesso::Block modulation, block;
  };

  Sizes sizes_;
  gesso::Weight text_norm_;
  gesso::Linear image_in_, text_in_;
  std::function<Tensor(const Tensor&)> time_in_;
  std::vector<Layer> layers_;
  gesso::Linear final_modulation_, image_out_;
};

}  // namespace qwen_image
