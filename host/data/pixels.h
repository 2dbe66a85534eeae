#pragma once

#include <gesso/tensor.h>

#include "data/views.h"
#include "util/json.h"

/// Between image files and tensors [1, 3, height, width] that run from -1 to 1.
namespace gesso {

struct Pixels {
  Tensor colours;
  Tensor mask;  ///< undefined if the image has none
};

/// It is an `Error` if a file is no longer what the manifest saw.
Pixels read_pixels(const Image& image, const Framing& framing);

/// An inpainting mask is [1, 1, height, width] and boolean, and the colours are grey where it is true.
Pixels read_pixels(const InputImage& input);

/// Bytes [height, width, 3] on the host. Undefined if the image is not finite.
Tensor rgb_of(const Tensor& pixels);

/// `metadata` is as `with_metadata` takes it, or null.
void write_png(const fs::path& file, const Tensor& pixels, const Json& metadata = {});

}  // namespace gesso
