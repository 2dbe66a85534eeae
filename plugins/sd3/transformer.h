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

/// The MMDiT.
class Transformer {
 public:
  Transformer(const gesso::Scope& scope, const Sizes& sizes);

  /// `latents` is [B, channels, height, width], and so is the result. `sigma` is [B].
  Tensor operator()(const Tensor& latents, const Tensor& sigma, const Tensor& text, const Tensor& pooled) const;

 private:
  gesso::Block image_in_;
  gesso::Linear text_in_;
  std::function<Tensor(const Tensor&)> time_in_, pooled_in_;
  std::vector<gesso::Block> blocks_;
  gesso::Linear final_modulation_, image_out_;
};

}  // namespace sd3
