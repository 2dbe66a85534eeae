#pragma once

#include <gesso/tensor.h>

#include "data/views.h"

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

void write_png(const fs::path& file, const Tensor& pixels);

}  // namespace gesso
