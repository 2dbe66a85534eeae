#pragma once

#include <gesso/tensor.h>

#include "data/picture_codec.h"
#include "files/paths.h"

/// Between picture files and tensors [1, 3, height, width] that run from -1 to 1.
namespace gesso {

Tensor read_pixels(const fs::path& file, Size size, Layer layer = Layer::on_white);
void write_png(const fs::path& file, const Tensor& pixels);

}  // namespace gesso
