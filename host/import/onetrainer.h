#pragma once

#include "import/trainers.h"

namespace gesso::import {

void import_onetrainer_concepts(Import& out, const Keys& args, const Json& concepts);

}  // namespace gesso::import
