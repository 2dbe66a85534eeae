#include "toy.h"

#include <gesso/plugin.h>

GESSO_PLUGIN("toy", "1.0.0", "family:toy optimizer:momentum scheduler:ramp compile:handmade") {
  registry.add("toy", std::make_unique<toy::ToyFamily<toy::Mixer>>());
  registry.add("momentum", std::make_unique<toy::Momentum>());
  registry.add("ramp", std::make_unique<toy::Ramp>());
  registry.add("handmade", std::make_unique<toy::Handmade>());
}
