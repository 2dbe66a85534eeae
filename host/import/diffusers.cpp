#include "import/trainers.h"

namespace gesso::import {

bool is_diffusers(const Input& /*input*/) { return false; }

void import_diffusers(Import& /*out*/, const Input& /*input*/) {}

}  // namespace gesso::import
