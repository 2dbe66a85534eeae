#pragma once

#include "import/trainers.h"

/// The parts of the import from kohya's sd-scripts and its GUI.
namespace gesso::import {

void import_kohya_objective(Import& out, const Keys& args, bool from_gui);
void import_kohya_datasets(Import& out, const Keys& args, Json datasets);
void import_kohya_samples(Import& out, const Keys& args, bool from_gui);

}  // namespace gesso::import
