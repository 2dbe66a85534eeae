#include <gesso/plugin.h>

#include "optimizers.h"

GESSO_PLUGIN("optimizers", GESSO_VERSION,
             "optimizer:adamw optimizer:adamw8bit optimizer:lion optimizer:lion8bit optimizer:adafactor "
             "optimizer:came optimizer:muon optimizer:prodigy optimizer:prodigy_schedule_free "
             "optimizer:schedule_free optimizer:sgd") {
  using namespace optimizers;
  registry.add("adamw", adamw(StateBits::fp32));
  registry.add("adamw8bit", adamw(StateBits::eight));
  registry.add("lion", lion(StateBits::fp32));
  registry.add("lion8bit", lion(StateBits::eight));
  registry.add("adafactor", adafactor());
  registry.add("came", came());
  registry.add("muon", muon());
  registry.add("prodigy", prodigy());
  registry.add("prodigy_schedule_free", prodigy_schedule_free());
  registry.add("schedule_free", schedule_free());
  registry.add("sgd", sgd());
}
