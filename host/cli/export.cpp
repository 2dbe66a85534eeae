#include "cli/commands.h"

namespace gesso {

void export_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) { fail("gesso export is not built yet."); }

}  // namespace gesso
