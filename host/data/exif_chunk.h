#pragma once

#include <optional>
#include <string_view>

namespace gesso {

/// The orientation, from 1 to 8, in the EXIF chunk of a PNG or a WebP file. libvips 8.12 reads neither.
std::optional<int> orientation_in_chunk(std::string_view bytes);

}  // namespace gesso
