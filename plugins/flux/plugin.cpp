#include <gesso/plugin.h>

#include "families.h"

GESSO_PLUGIN("flux", GESSO_VERSION, "family:flux1 family:flux2") {
  registry.add("flux1", flux::flux1_family());
  registry.add("flux2", flux::flux2_family());
}
