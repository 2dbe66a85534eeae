#include "adapter_tools/tools.h"

#include "files/changes.h"
#include "memory/device.h"
#include "util/signals.h"

namespace gesso {

void between_layers() {
  release_mappings();
  stop_if_requested();
}

Tensor require_finite(const Tensor& values, const std::string& name) {
  if (values.numel() > 0 && !std::isfinite(values.abs().max().item<double>()))
    fail(name, " overflows in ", name_of(values.scalar_type()), ". Use smaller weights, or a wider type.");
  return values;
}

}  // namespace gesso
