#pragma once

#include <gesso/image_inputs.h>

/// How many reference images each generation takes, and at what size a sample sees them. `multiple` is the side of a
/// patch in pixels.
namespace flux {

gesso::ImageInputs kontext_references(int64_t multiple);
gesso::ImageInputs flux2_references(int64_t multiple);

}  // namespace flux
