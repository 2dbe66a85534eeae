#include <gesso/plugin.h>

#include "unet_model.h"

GESSO_PLUGIN("sdxl", GESSO_VERSION, "family:sd15 family:sdxl") {
  registry.add("sd15", sdxl::sd15_family());
  registry.add("sdxl", sdxl::sdxl_family());
}
