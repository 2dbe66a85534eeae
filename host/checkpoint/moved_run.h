#pragma once

#include "config/document.h"

namespace gesso {

/// For a run folder's own config, whose paths are absolute. If the folder has moved since they were written, each one
/// that leads nowhere is looked for where it lay as seen from the folder. It leaves any other config alone.
void follow_moved_run(Document& config);

}  // namespace gesso
