#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace sdxl {

using gesso::Tensor;
using gesso::Tensors;

inline constexpr const char* transformer_block_class = "BasicTransformerBlock";
inline constexpr const char* resnet_class = "ResnetBlock2D";

/// SD 1.5 is told only the time and the text, and its transformers begin and end with 1x1 convolutions.
enum class Generation : uint8_t { sd15, sdxl };

struct Sizes {
  /// Of the way down and the middle, which are all that a ControlNet has.
  Sizes(const gesso::ConfigFile& config, Generation generation);
  static Sizes of_unet(const gesso::ConfigFile& config, Generation generation);

  /// One resolution, on the way down or up.
  struct Level {
    int64_t width = 0, heads = 0;
    bool attends = false;  ///< whether a transformer follows each resnet
    gesso::Shape depths;   ///< each one's blocks; the small ControlNets have none
  };

  bool xl;
  std::vector<Level> down, up;
  Level middle;  ///< a second resnet follows its transformer, which the distilled models lack
  int64_t in_channels, out_channels;
  int64_t stored_in_channels = in_channels;  ///< fewer if the model grows an input
  int64_t groups;
  int64_t text, size_features,
      added;  ///< the features of a text row, of each size number, and of all that joins the time
  double epsilon;
};

/// What a UNet is told beside the image. `time` is [B], from 0 to 999, and `geometry` is [B, 6]. Only SDXL takes the
/// last two.
struct Context {
  Tensor time, text, pooled, geometry;
};

/// What a side network adds, by the places of the encoder's outputs. Any may be undefined, or missing at the end.
struct Steering {
  Tensors within;  ///< the next stage of the encoder sees these too
  Tensors after;   ///< only the way up sees these
};

/// From the image, the time embedding and the text to the image.
using Stage = std::function<Tensor(const Tensor&, const Tensor&, const Tensor&)>;
using Layer = std::function<Tensor(const Tensor&)>;

class TimeEmbedding {
 public:
  TimeEmbedding(const gesso::Scope& scope, const Sizes& sizes);
  Tensor operator()(const Context& context) const;

 private:
  int64_t time_features_, size_features_;
  Layer time_in_, added_in_;
};

/// The way down and the middle. Its outputs are those of the first convolution, of each resnet with its transformer,
/// of each downsampler, and of the middle.
class Encoder {
 public:
  Encoder(const gesso::Scope& scope, const Sizes& sizes);

  /// Of the outputs.
  const gesso::Shape& widths() const { return widths_; }
  Tensors operator()(Tensor x, const Tensor& embedding, const Tensor& text, Steering steering) const;

 private:
  std::vector<Stage> stages_;
  gesso::Shape widths_;
};

class Unet {
 public:
  Unet(const gesso::Scope& scope, const Sizes& sizes);
  Tensor operator()(const Tensor& input, const Context& context, Steering steering) const;

 private:
  struct UpLevel {
    std::vector<Stage> stages;
    Layer after_upsampling;
  };

  TimeEmbedding embedding_;
  gesso::GroupNorm out_norm_;
  gesso::Conv2d out_;
  Encoder encoder_;
  std::vector<UpLevel> up_;
};

}  // namespace sdxl
