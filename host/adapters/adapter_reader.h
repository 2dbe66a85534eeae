#pragma once

#include "model/pipeline.h"

namespace gesso {

/// Attaches the adapters in a file of any trainer to the layers that it names, times `strength`.
/// A tensor that fits no layer is an `Error`: leaving it out would silently give another picture.
void attach_file(const Pipeline& pipeline, const fs::path& file, double strength, at::Device device);

}  // namespace gesso
