#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

#include <set>

namespace sd3 {

using gesso::Tensor;

inline constexpr const char* joint_block_class = "JointTransformerBlock";
inline constexpr const char* patch_embed_class = "PatchEmbed";

struct Sizes {
  explicit Sizes(const gesso::ConfigFile& config);

  int64_t heads, head_width, width, depth;
  int64_t channels, text, pooled;  ///< the features of each input
  int64_t table_side;              ///< of the position table, in patches
  bool normed_heads;
  std::set<int64_t> dual;  ///< the blocks with a second attention, over the image alone
};

/// What makes a token of each 2x2 patch of latents.
inline constexpr gesso::Window patch_window{.size = 2, .stride = 2, .padding = 0};

struct Inputs {
  Tensor latents;  ///< [B, channels, height, width]
  Tensor sigma;    ///< [B]
  Tensor text, pooled;
};

/// The MMDiT.
class Transformer {
 public:
  /// That of a side network has no output layers, and gives only `states`.
  Transformer(const gesso::Scope& scope, const Sizes& sizes, gesso::Role role = gesso::Role::denoiser);

  /// The result is like the latents. Each of a ControlNet's `residuals` is added after a run of blocks.
  Tensor operator()(const Inputs& inputs, const gesso::Tensors& residuals = {}) const;

  /// The image's tokens after each block, if `control` is added to them before the first.
  gesso::Tensors states(const Inputs& inputs, const Tensor& control) const;

 private:
  using Layer = std::function<Tensor(const Tensor&)>;
  /// May replace the image's tokens that a block has given.
  using Visit = std::function<void(size_t block, Tensor& tokens)>;

  Tensor conditioning_vector(const Inputs& inputs) const;
  Tensor run_blocks(const Inputs& inputs, const Tensor& vec, const Tensor& control, const Visit& after) const;

  gesso::Block image_in_;
  gesso::Linear text_in_;
  Layer time_in_, pooled_in_;
  std::vector<gesso::Block> blocks_;
  Layer final_modulation_, image_out_;
};

}  // namespace sd3
