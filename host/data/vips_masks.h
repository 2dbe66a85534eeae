#pragma once

#include "data/picture_codec.h"
#include "data/vips_image.h"

namespace gesso {

/// For `Layer::mask` or `Layer::alpha`.
MaskTraits survey_mask(std::string_view bytes, Layer layer);

/// `Layer::mask`, as 8-bit grey.
Image open_mask(std::string_view bytes);

}  // namespace gesso
