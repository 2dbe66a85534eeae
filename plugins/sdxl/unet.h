#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace sdxl {

using gesso::Tensor;

inline constexpr const char* transformer_block_class = "BasicTransformerBlock";
inline constexpr const char* resnet_class = "ResnetBlock2D";

/// SD 1.5 is told only the time and the text, and its transformers begin and end with 1x1 convolutions.
enum class Generation : uint8_t { sd15, sdxl };

struct Sizes {
  Sizes(const gesso::ConfigFile& config, Generation generation);

  /// One resolution, on the way down or up.
  struct Level {
    int64_t width = 0, heads = 0;
    gesso::Shape depths;  ///< for each resnet, the transformer blocks that follow it; 0 for none
  };

  bool xl;
  std::vector<Level> down, up;
  int64_t middle_depth = 0;  ///< 0 for a middle of one resnet, as in the distilled models
  int64_t channels, groups;
  int64_t text, size_features,
      added;  ///< the features of a text row, of each size number, and of all that joins the time
  double epsilon;
};

class Unet {
 public:
  Unet(const gesso::Scope& scope, const Sizes& sizes);

  /// `time` is [B], from 0 to 999, and `geometry` is [B, 6]. Only SDXL takes the last two.
  Tensor operator()(const Tensor& latents, const Tensor& time, const Tensor& text, const Tensor& pooled = {},
                    const Tensor& geometry = {}) const;

 private:
  using Layer = std::function<Tensor(const Tensor&)>;
  /// From the image, the time embedding and the text to the image.
  using Stage = std::function<Tensor(const Tensor&, const Tensor&, const Tensor&)>;

  struct UpLevel {
    std::vector<Stage> stages;
    Layer after_upsampling;
  };

  Sizes sizes_;
  Layer time_in_, added_in_;
  std::vector<Stage> down_;  ///< each one's output is kept for one stage on the way up
  std::vector<Stage> middle_;
  std::vector<UpLevel> up_;
  gesso::GroupNorm out_norm_;
  gesso::Conv2d out_;
};

}  // namespace sdxl
