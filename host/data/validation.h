#pragma once

#include "data/manifest.h"

namespace gesso {

/// Settles every dataset's `holdout`. An image is known by its file's bytes, so it is chosen once, and excluded
/// wherever else it occurs: in another dataset, under another name, or through a link.
void choose_validation(Manifest& manifest);

}  // namespace gesso
