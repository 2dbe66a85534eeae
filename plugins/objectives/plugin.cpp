#include <gesso/plugin.h>

#include "objectives.h"

GESSO_PLUGIN("objectives", GESSO_VERSION,
             "objective:denoising objective:dpo objective:orpo objective:lcm objective:slider") {
  registry.add("denoising", objectives::denoising());
  registry.add("dpo", objectives::dpo());
  registry.add("orpo", objectives::orpo());
  registry.add("lcm", objectives::lcm());
  registry.add("slider", objectives::slider());
}
