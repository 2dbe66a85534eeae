#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "util/size.h"

namespace gesso {

/// A perceptual hash of an image's subject, which is all but a plain margin.
struct Fingerprint {
  static constexpr size_t frequencies = 8, cells = 6;

  /// The cosine transform of its brightness. Each term is weighted by its frequency, which makes them of one size.
  std::array<int16_t, frequencies * frequencies> detail{};
  std::array<uint8_t, 3 * cells * cells> colours{};
  float log_aspect = 0;
};

/// Raise it with any change to how one is taken.
constexpr int fingerprint_version = 1;

/// `size` is the image's own.
Fingerprint fingerprint_of(std::string_view file_bytes, Size size);

/// Whether one image is the other, rescaled, recompressed or slightly changed.
bool are_alike(const Fingerprint& first, const Fingerprint& second);

}  // namespace gesso
