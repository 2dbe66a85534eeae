#pragma once

#include "data/buckets.h"
#include "data/manifest.h"

namespace gesso {

/// A file as the model gets it, beside a target or a prompt.
struct InputImage {
  fs::path path;
  std::string digest;
  Framing framing;
  bool opaque = false;     ///< whether its transparency is ignored, and not shown as white
  bool as_pixels = false;  ///< or else as latents
  /// For inpainting it has a mask: a file of its shape, or a random one.
  fs::path mask;
  std::string mask_digest;
  std::optional<int64_t> mask_seed;

  bool is_masked() const { return !mask.empty() || mask_seed; }
  /// All that decides its pixels.
  std::string key() const;
};

std::vector<Size> sizes_of(const std::vector<InputImage>& images);

/// One of the forms in which an image is trained, with all that goes with it.
struct View {
  Framing framing;
  std::vector<InputImage> inputs;
  std::optional<InputImage> rejected;
};

/// Each of `framings_of` has one, or several if its inpainting masks are random.
std::vector<View> views_of(const Image& image, InputRules::Use use, int64_t variants);

/// What the text encoders read. It has images only if one of them sees those.
struct Text {
  std::string words;
  std::vector<InputImage> images;

  std::string images_key() const;
  bool operator<(const Text& other) const;
};

}  // namespace gesso
