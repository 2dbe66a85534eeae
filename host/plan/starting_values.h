#pragma once

#include "config/config.h"
#include "model/opened_model.h"

namespace gesso {

struct StartingValue {
  std::string key;  ///< dotted, as "data.0.holdout"
  Json value;       ///< paths are absolute
  std::string reason;
};

/// What a new config should say for this model, adapter kind, objective, optimizer and data. A caller skips the keys
/// that the user has chosen. The config needs no length, but the save interval follows one that it has.
std::vector<StartingValue> starting_values(const Config& config, const OpenedModel& opened);

}  // namespace gesso
