#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

/// Qwen2.5-VL's vision tower.
namespace qwen_image {

using gesso::Tensor;
using gesso::Tensors;

struct TowerSizes {
  explicit TowerSizes(const gesso::ConfigFile& config);

  int64_t width, hidden, heads, layers, out;
  int64_t patch, window;  ///< their sides, in pixels
  int64_t frames;         ///< that a patch spans; an image is repeated for each
  int64_t merged;         ///< a token is a square of so many patches each way
  gesso::Shape unwindowed_layers;
};

/// The `vision_config` that the shapes imply.
std::string infer_tower_config(const gesso::StoredTensors& stored);

class VisionTower {
 public:
  VisionTower(const gesso::Scope& scope, const TowerSizes& sizes);

  /// In pixels. An image's sides must be multiples of it.
  int64_t token_side() const { return sizes_.patch * sizes_.merged; }

  /// From each image's pixels [1, 3, height, width], from 0 to 255, to its tokens [1, D, rows, columns].
  Tensors operator()(const Tensors& images) const;

 private:
  Tensor embed(const Tensor& pixels) const;
  Tensor merge(const Tensor& patches) const;

  TowerSizes sizes_;
  gesso::Weight filters_;
  std::vector<gesso::Block> blocks_;
  gesso::RmsNorm norm_;
  gesso::Linear merger_in_, merger_out_;
};

}  // namespace qwen_image
