#pragma once

#include <gesso/options.h>

#include "util/json.h"

namespace gesso {

inline constexpr int64_t config_version = 1;

struct TableSchema {
  std::string name;
  std::vector<Option> options;
  bool repeats = false;  ///< as [[data]] does
};

/// The host's keys, table by table, in the order in which they are written out.
const std::vector<TableSchema>& host_schema();

const std::vector<Option>& host_options(const std::string& table);

/// share/components.toml
const Json& known_components();

/// The keys of one entry of `sample.prompts`.
std::vector<Option> prompt_options();

}  // namespace gesso
