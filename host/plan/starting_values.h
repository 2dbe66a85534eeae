#pragma once

#include "config/config.h"
#include "model/opened_model.h"

namespace gesso {

struct StartingValue {
  std::string key;  ///< dotted, as "data.0.holdout"
  Json value;       ///< paths are absolute
  std::string reason;
};

/// What a new config should say for this model, adapter kind, objective, optimizer and data. The config needs no
/// length. Whatever it says under these keys is ignored, so a caller skips those that the user has chosen.
std::vector<StartingValue> starting_values(const Config& config, const OpenedModel& opened);

}  // namespace gesso
