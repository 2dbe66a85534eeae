#include "cli/commands.h"

namespace gesso {

void adapter_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) { fail("gesso adapter is not built yet."); }

}  // namespace gesso
