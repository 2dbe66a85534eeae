#include "cli/commands.h"

namespace gesso {

void settings_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) {
  fail("gesso settings is not built yet.");
}

}  // namespace gesso
