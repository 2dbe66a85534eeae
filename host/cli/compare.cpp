#include "cli/commands.h"

namespace gesso {

void compare_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) { fail("gesso compare is not built yet."); }

}  // namespace gesso
