#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace flux {

using gesso::Tensor;

inline constexpr const char* double_block_class = "FluxTransformerBlock";
inline constexpr const char* single_block_class = "FluxSingleTransformerBlock";

struct Sizes {
  explicit Sizes(const gesso::ConfigFile& config);

  int64_t heads, head_width, width;
  int64_t double_blocks, single_blocks;
  int64_t patch, text, pooled;  ///< the features of each input
  gesso::Shape rope_axes;
  bool guided;
};

/// Two linear layers with a SiLU between them.
struct Embedder {
  Embedder(const gesso::Scope& scope, int64_t in, int64_t width);
  Tensor operator()(const Tensor& x) const;

  gesso::Linear first, second;
};

/// The FLUX.1 denoiser.
class Transformer {
 public:
  Transformer(const gesso::Scope& scope, const Sizes& sizes);

  /// `latents` is [B, channels, height, width], and so is the result. `sigma` and `guidance` are [B].
  Tensor operator()(const Tensor& latents, const Tensor& sigma, const Tensor& guidance, const Tensor& text,
                    const Tensor& pooled) const;

 private:
  gesso::Shape rope_axes_;
  gesso::Linear image_in_, text_in_;
  Embedder time_in_, pooled_in_;
  std::optional<Embedder> guidance_in_;
  std::vector<gesso::Block> double_blocks_, single_blocks_;
  gesso::Linear final_modulation_, image_out_;
};

}  // namespace flux
