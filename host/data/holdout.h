#pragma once

#include "data/manifest.h"

namespace gesso {

/// Settles every dataset's `holdout`. A picture is known by its file's bytes, so it is held out once, and excluded
/// wherever else it occurs: in another dataset, under another name, or through a link.
void hold_out(Manifest& manifest);

}  // namespace gesso
