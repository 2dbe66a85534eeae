#pragma once

#include "config/check.h"
#include "config/config.h"

namespace gesso {

/// From [adapter] and [[embeddings]]: the config's `adapter`, `words` and `trainables`, and their settings.
void read_trainables(const Table& root, Catalog& catalog, Config& config);

}  // namespace gesso
