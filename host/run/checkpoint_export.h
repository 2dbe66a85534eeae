#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_folder.h"
#include "config/config.h"

namespace gesso {

/// Writes what the run would have exported at that step, on the CPU. `config` has the checkpoint's settings.
void export_checkpoint(Config config, const Checkpoint& checkpoint, RunFolder& folder);

}  // namespace gesso
