#include "import/trainers.h"

namespace gesso::import {

bool is_ai_toolkit(const Input& /*input*/) { return false; }

void import_ai_toolkit(Import& /*out*/, const Input& /*input*/) {}

}  // namespace gesso::import
