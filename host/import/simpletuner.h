#pragma once

#include "import/trainers.h"

namespace gesso::import {

void import_simpletuner_adapter(Import& out, const Keys& args);

/// The run folder, checkpoints, the hub and samples.
void import_simpletuner_outputs(Import& out, const Keys& args);

void import_simpletuner_datasets(Import& out, const Keys& args, Json backends);

}  // namespace gesso::import
