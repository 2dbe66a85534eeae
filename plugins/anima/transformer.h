#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace anima {

using gesso::Tensor;

inline constexpr const char* block_class = "CosmosTransformerBlock";

struct Sizes {
  explicit Sizes(const gesso::ConfigFile& config);

  int64_t heads, head_width, width, mlp, layers;
  int64_t channels, text;
  int64_t bottleneck;  ///< of each modulation
  gesso::Shape rope_axes;
  double rope_base;
};

/// Cosmos-Predict2's, for one frame.
class Transformer {
 public:
  Transformer(const gesso::Scope& scope, const Sizes& sizes);

  /// `patches` is [B, features, rows, columns] with the channel first in each patch. In the result it is last.
  Tensor operator()(const Tensor& patches, const Tensor& sigma, const Tensor& text) const;

 private:
  Sizes sizes_;
  gesso::Linear image_in_, time_in_, time_out_;
  gesso::Weight time_norm_;
  std::vector<gesso::Block> blocks_;
  gesso::Linear final_in_, final_out_, image_out_;
};

}  // namespace anima
