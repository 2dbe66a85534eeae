#include "import/trainers.h"

namespace gesso::import {

bool is_musubi(const Input& /*input*/) { return false; }

void import_musubi(Import& /*out*/, const Input& /*input*/) {}

}  // namespace gesso::import
