#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "util/size.h"

namespace gesso {

/// What is taken from a picture with transparency.
enum class Layer : uint8_t {
  on_white,
  colour,  ///< as if it were opaque
  alpha,   ///< as grey; white where the picture has none
};

/// Reads and writes pictures. Formats are known by content. A failure is an `Error` that gives only the reason.
class PictureCodec {
 public:
  virtual ~PictureCodec() = default;

  /// The size as a viewer shows it, from the header alone.
  virtual Size measure(std::string_view file_bytes) const = 0;

  /// Upright sRGB rows, three bytes a pixel, scaled to cover `size` and cropped to its centre.
  virtual std::vector<uint8_t> decode(std::string_view file_bytes, Size size, Layer layer) const = 0;

  virtual std::string encode_png(const uint8_t* rgb, Size size) const = 0;
};

/// libvips brings a hundred libraries, so the codec is a module that is loaded on the first call.
const PictureCodec& picture_codec();

}  // namespace gesso
