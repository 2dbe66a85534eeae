#pragma once

#include "util/json.h"

namespace gesso {

/// Settings by keys such as "data.0.path", in their order. Lists of plain values stay whole.
Json dotted(const Json& settings);

}  // namespace gesso
