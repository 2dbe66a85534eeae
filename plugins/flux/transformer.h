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
  gesso::Shape rope_axes;
  double rope_base;
  bool guided;
};

class Transformer {
 public:
  Transformer(const gesso::Scope& scope, const Sizes& sizes);

  /// `patches` is [B, features, rows, columns], and so is the result. `sigma` and `guidance` are [B].
  Tensor operator()(const Tensor& patches, const Tensor& sigma, const Tensor& guidance, const Tensor& text,
                    const Tensor& pooled = {}) const;

 private:
  using Layer = std::function<Tensor(const Tensor&)>;

  Sizes sizes_;
  gesso::Linear image_in_, text_in_;
  Layer time_in_, guidance_in_, pooled_in_;
  Layer text_modulation_, image_modulation_, single_modulation_;
  std::vector<gesso::Block> double_blocks_, single_blocks_;
  gesso::Linear final_modulation_, image_out_;
};

}  // namespace flux
