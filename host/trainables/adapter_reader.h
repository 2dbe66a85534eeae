#pragma once

#include "config/config.h"
#include "model/opened_model.h"

namespace gesso {

/// Attaches the adapters in a file of any trainer to the layers that it names, times `strength`.
/// A tensor that fits no layer is an `Error`: leaving it out would silently give another image.
void attach_file(const OpenedModel& opened, const fs::path& file, const AdapterKinds& kinds, double strength,
                 at::Device device);

}  // namespace gesso
