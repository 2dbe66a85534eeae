#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "util/size.h"

/// BMP and TGA, through stb_image. libvips reads them only through ImageMagick, which the package leaves out, and which
/// runs other programs for some files.
namespace gesso {

/// From the header alone. Nothing if it is in neither format.
std::optional<Size> bitmap_size(std::string_view bytes);

struct Bitmap {
  Size size;
  int bands = 0;
  std::unique_ptr<uint8_t, void (*)(void*)> rows;
};

/// A failure is an `Error` that gives only the reason.
Bitmap read_bitmap(std::string_view bytes);

}  // namespace gesso
