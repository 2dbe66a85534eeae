#pragma once

#include <gesso/image_inputs.h>

/// How the Edit pipelines and their processor scale an image. Both work on 8 bits in fixed point, and round after each
/// axis. These do the same on any device, for int32 pixels [1, 3, height, width] from 0 to 255.
namespace qwen_image {

using gesso::Extent;
using gesso::Tensor;

/// The image's shape with the area of a square of that side, in multiples of 32.
Extent with_area_of(int64_t side, Extent image);
/// Whether `with_area_of` gives this size for some image. It may not give it for the size itself.
bool has_area_of(int64_t side, Extent image);
Extent rounded_to(int64_t multiple, Extent image);

/// As PIL does it.
Tensor lanczos(const Tensor& pixels, Extent size);
/// As torchvision does it on the CPU.
Tensor bicubic(const Tensor& pixels, Extent size);

}  // namespace qwen_image
