#include "cli/commands.h"

namespace gesso {

void dataset_command(const Arguments& /*arguments*/, Catalog& /*catalog*/) { fail("gesso dataset is not built yet."); }

}  // namespace gesso
