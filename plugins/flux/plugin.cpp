#include <gesso/plugin.h>

#include "flux1.h"

GESSO_PLUGIN("flux", GESSO_VERSION, "family:flux1") { registry.add("flux1", flux::flux1_family()); }
