#include <gesso/plugin.h>

#include "adapters.h"

GESSO_PLUGIN("adapters", GESSO_VERSION,
             "adapter:lora adapter:dora adapter:lokr adapter:locon adapter:loha adapter:custom_diffusion "
             "adapter:controlnet adapter:t2i_adapter") {
  registry.add("lora", adapters::lora());
  registry.add("dora", adapters::dora());
  registry.add("lokr", adapters::lokr());
  registry.add("locon", adapters::locon());
  registry.add("loha", adapters::loha());
  registry.add("custom_diffusion", adapters::custom_diffusion());
  registry.add("controlnet", adapters::controlnet());
  registry.add("t2i_adapter", adapters::t2i_adapter());
}
