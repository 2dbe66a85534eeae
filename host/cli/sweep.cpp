#include "cli/commands.h"

namespace gesso {

void sweep_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) { fail("gesso sweep is not built yet."); }

}  // namespace gesso
