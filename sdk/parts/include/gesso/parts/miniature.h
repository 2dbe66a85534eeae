#pragma once

#include <gesso/family.h>

namespace gesso::parts {

/// Collects the files for `Family::miniature`. It knows tiny forms of the shared parts, with their tokenizers.
class Miniature {
 public:
  /// `pipeline_class` is the `_class_name` in model_index.json.
  explicit Miniature(const std::string& pipeline_class);

  Miniature& add(const std::string& name, const std::string& contents);

  /// Its latents span four pixels each way.
  Miniature& add_vae(int64_t latent_channels);
  /// Its latents span eight pixels each way, and have four channels. Since SDK 1.1.
  Miniature& add_qwen_image_vae();
  /// `width` is that of the hidden states, and of any projection.
  Miniature& add_clip(const std::string& folder, int64_t width);
  Miniature& add_t5(const std::string& folder, int64_t width);
  Miniature& add_language_model(const std::string& folder, int64_t width, int64_t layers);

  TextFiles files() const { return files_; }

 private:
  TextFiles files_;
};

}  // namespace gesso::parts
