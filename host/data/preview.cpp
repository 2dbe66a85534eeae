#include "data/preview.h"

#include <gesso/error.h>

#include <algorithm>
#include <cmath>

#include "data/image_codec.h"
#include "files/mapped_file.h"

namespace gesso {

std::string preview_png(const fs::path& file, int64_t side) {
  const MappedFile contents(file);
  const auto size = image_codec().measure(contents.bytes());
  if (!size || size->area() > most_pixels) fail(file.string(), " is not an image that can be shown.");
  const double scale =
      std::min(1.0, static_cast<double>(side) / static_cast<double>(std::max(size->width, size->height)));
  const auto scaled = [&](int64_t length) {
    return std::max<int64_t>(1, std::llround(scale * static_cast<double>(length)));
  };
  const Size small{.width = scaled(size->width), .height = scaled(size->height)};
  return image_codec().encode_png(
      image_codec().decode(contents.bytes(), {.scaled = small, .bucket = small}, Layer::on_white).data(), small);
}

}  // namespace gesso
