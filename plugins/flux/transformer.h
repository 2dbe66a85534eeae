#pragma once

#include <gesso/layers.h>
#include <gesso/model_files.h>

namespace flux {

using gesso::Tensor;

/// FLUX.2 has no biases, gates its MLPs, takes no pooled vector, and shares three modulations among all its blocks.
enum class Generation : uint8_t { flux1, flux2 };

/// The double blocks' class, then the single blocks'.
std::vector<std::string> block_classes(Generation generation);

/// diffusers' names for the layers of each half of a double block.
struct StreamNames {
  const char *modulation, *q, *k, *v, *q_norm, *k_norm, *out, *mlp;
};
inline constexpr StreamNames image_names{"norm1", "to_q", "to_k", "to_v", "norm_q", "norm_k", "to_out.0", "ff"};
inline constexpr StreamNames text_names{"norm1_context", "add_q_proj",   "add_k_proj", "add_v_proj",
                                        "norm_added_q",  "norm_added_k", "to_add_out", "ff_context"};

struct Sizes {
  Sizes(const gesso::ConfigFile& config, Generation generation);

  Generation generation;
  bool first;  ///< whether it is FLUX.1
  gesso::Bias bias;
  int64_t heads, head_width, width;
  int64_t mlp, mlp_in;  ///< the features after the activation, and before it
  int64_t double_blocks, single_blocks;
  int64_t patch, text, pooled;  ///< the features of each input
  int64_t out;                  ///< those of a predicted patch
  gesso::Shape rope_axes;
  double rope_base;
  bool guided;
};

struct Inputs {
  Tensor patches;             ///< [B, features, rows, columns]
  gesso::Tensors references;  ///< the same, each with rows and columns of its own
  Tensor sigma, guidance;     ///< [B]
  Tensor text, pooled;
};

/// Tokens that belong after blocks: the image's for double blocks, and the text's and the image's for single ones.
struct AfterBlocks {
  gesso::Tensors double_blocks, single_blocks;
};

class Transformer {
 public:
  /// That of a side network has no output layers, and gives only `states`.
  Transformer(const gesso::Scope& scope, const Sizes& sizes, gesso::Role role = gesso::Role::denoiser);

  /// [B, features, rows, columns]. Each of a ControlNet's `residuals` is added after a run of blocks.
  Tensor operator()(const Inputs& inputs, const AfterBlocks& residuals = {}) const;

  /// What each block gives, if `control` is added to the image's tokens before the first.
  AfterBlocks states(const Inputs& inputs, const Tensor& control) const;

 private:
  using Layer = std::function<Tensor(const Tensor&)>;
  /// May replace the tokens that a block has given.
  using Visit = std::function<void(size_t block, Tensor& tokens)>;

  Tensor conditioning_vector(const Inputs& inputs) const;
  Tensor run_blocks(const Inputs& inputs, const Tensor& vec, const Tensor& control, const Visit& after_double,
                    const Visit& after_single) const;

  Sizes sizes_;
  gesso::Linear image_in_, text_in_;
  Layer time_in_, guidance_in_, pooled_in_;
  Layer text_modulation_, image_modulation_, single_modulation_;
  std::vector<gesso::Block> double_blocks_, single_blocks_;
  Layer final_modulation_, image_out_;
};

/// [B, features, rows, columns] as [B, tokens, features].
inline Tensor tokens_of(const Tensor& patches) { return patches.flatten(2).mT(); }

}  // namespace flux
