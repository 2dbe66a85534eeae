#pragma once

#include <span>

#include "util/json.h"

namespace gesso {

/// One setting that the step from `version` to the next renames, converts or retires.
struct Migration {
  int64_t version = 0;
  std::string table, key;  ///< the table may be a list of them, and the key may be dotted
  std::string new_key;     ///< in the same table; empty if the setting is gone
  std::string reason;
  Json (*convert)(const Json& value) = nullptr;
};

/// Brings the settings of a config or a checkpoint to the current version, and returns a sentence for each change.
/// Settings without a version are of version 1, and those of a newer one stay as they are.
std::vector<std::string> migrate(Json& settings);

/// `steps` are in order of version.
std::vector<std::string> migrate(Json& settings, std::span<const Migration> steps, int64_t newest);

}  // namespace gesso
