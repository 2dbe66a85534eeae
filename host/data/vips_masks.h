#pragma once

#include "data/image_codec.h"
#include "data/vips_image.h"

namespace gesso {

/// For `Layer::mask` or `Layer::alpha`.
MaskTraits survey_mask(std::string_view bytes, Layer layer);

/// `Layer::mask`, as 8-bit grey.
VipsPointer open_mask(std::string_view bytes);

}  // namespace gesso
