#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace z_image {

using gesso::Tensor;

inline constexpr const char* block_class = "ZImageTransformerBlock";
/// Learned tokens fill the text, and the image, to a multiple of this.
inline constexpr int64_t token_multiple = 32;

struct Sizes {
  explicit Sizes(const gesso::ConfigFile& config);

  int64_t width, heads, time, channels, text;
  int64_t layers, refiners;
  gesso::Shape rope_axes;
  double rope_base, epsilon, time_scale;
};

class Transformer {
 public:
  struct Text {
    Tensor rows;  ///< [B, T, features], where T is a multiple of `token_multiple`
    Tensor real;  ///< [B, T], false for the fill
    Tensor mask;  ///< [B, T], false beyond an image's own fill; undefined if that ends at T for all
  };

  Transformer(const gesso::Scope& scope, const Sizes& sizes);

  /// `patches` is [B, features, rows, columns], and so is the result. `time` [B] is 0 for noise and 1 for an image.
  Tensor operator()(const Tensor& patches, const Tensor& time, const Text& text) const;

 private:
  Sizes sizes_;
  gesso::Linear image_in_, time_in_, time_out_, text_in_;
  gesso::Weight text_norm_, image_fill_, text_fill_;
  std::vector<gesso::Block> noise_refiner_, context_refiner_, layers_;
  gesso::Linear final_scale_, image_out_;
};

}  // namespace z_image
