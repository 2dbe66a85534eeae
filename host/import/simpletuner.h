#pragma once

#include "import/trainers.h"

namespace gesso::import {

void import_simpletuner_datasets(Import& out, const Keys& args, Json backends);

}  // namespace gesso::import
