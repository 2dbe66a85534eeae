#include "cli/commands.h"

namespace gesso {

void caption_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) { fail("gesso caption is not built yet."); }

}  // namespace gesso
