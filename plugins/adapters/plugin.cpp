#include <gesso/plugin.h>

#include "adapters.h"

GESSO_PLUGIN("adapters", GESSO_VERSION, "adapter:lora adapter:dora adapter:lokr") {
  registry.add("lora", adapters::lora());
  registry.add("dora", adapters::dora());
  registry.add("lokr", adapters::lokr());
}
