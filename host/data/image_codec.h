#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/buckets.h"

namespace gesso {

/// What is taken from an image with transparency.
enum class Layer : uint8_t {
  on_white,
  colour,  ///< as if it were opaque
  alpha,   ///< as grey; white where the image has none
  mask,    ///< as grey: its brightest channel on black, up to 1, 255 or 65535, whichever its values reach
};

/// What a mask, or an image's transparency, does to the loss.
struct MaskTraits {
  bool white = false;           ///< it leaves nothing out
  bool dark = false;            ///< it leaves next to nothing in
  bool black_on_clear = false;  ///< the paint is what it leaves out
  bool as_seen = false;         ///< `Layer::on_white` gives its weights
};

/// Drawn text, cropped to its ink: a byte a pixel, from 0 for none.
struct Lettering {
  Size size;
  std::vector<uint8_t> ink;
};

/// No larger image is decoded.
constexpr int64_t most_pixels = int64_t{1} << 28;

constexpr const char* image_formats = "JPEG, PNG, WebP, TIFF, AVIF, HEIC, JPEG XL, GIF, BMP, TGA, PPM or JPEG 2000";

/// Reads and writes images, on any thread. Formats are known by content. A failure is an `Error` that gives only the
/// reason.
class ImageCodec {
 public:
  virtual ~ImageCodec() = default;

  /// The size as a viewer shows it, from the header alone. Nothing if it is in none of `image_formats`.
  virtual std::optional<Size> measure(std::string_view file_bytes) const = 0;

  /// Decodes all of it, and keeps nothing. What passes, `decode` can read.
  virtual void verify(std::string_view file_bytes) const = 0;

  /// For `Layer::mask` or `Layer::alpha`.
  virtual MaskTraits survey(std::string_view file_bytes, Layer layer) const = 0;

  /// Upright sRGB rows, three bytes a pixel.
  virtual std::vector<uint8_t> decode(std::string_view file_bytes, const Framing& framing, Layer layer) const = 0;

  virtual std::string encode_png(const uint8_t* rgb, Size size) const = 0;

  /// Plain text in letters of `height` pixels, wrapped to `width`. It must have something to show.
  virtual Lettering letter(const std::string& text, int64_t height, int64_t width) const = 0;
};

/// libvips brings a hundred libraries, so the codec is a module that is loaded on the first call.
const ImageCodec& image_codec();

}  // namespace gesso
