#pragma once

#include "config/config.h"
#include "trainables/adapter.h"

namespace gesso {

struct AdapterUse {
  at::Device device = at::kCPU;
  double strength = 1;
  bool to_train = false;  ///< or else it is frozen, beside any others
  /// Set for a helper, which this turns on and off. That may change only the denoiser's layers.
  const AdapterControl* control = nullptr;
};

/// Attaches the adapters in a file of any trainer to the layers that it names.
/// A tensor that fits no layer is an `Error`: leaving it out would silently give another image.
void attach_file(const OpenedModel& opened, const fs::path& file, const AdapterKinds& kinds, const AdapterUse& use);

}  // namespace gesso
