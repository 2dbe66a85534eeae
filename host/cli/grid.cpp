#include "cli/commands.h"

namespace gesso {

void grid_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) { fail("gesso grid is not built yet."); }

}  // namespace gesso
