#include <gesso/runtime/log_sinks.h>

#include <iostream>

#include "cli/commands.h"
#include "conformance/checks.h"
#include "util/text.h"

namespace gesso {

void check_plugin_command(const Arguments& arguments, Catalog& catalog) {
  setenv("GESSO_STRICT_POOL", "1", 1);  // so that a CPU finds what would fail on a GPU
  log::set_voice(log::Voice::errors);
  conformance::Suite suite(catalog, arguments.device());
  for (const std::string& key : catalog.plugins().at(0).note.components)
    conformance::check_component(suite, key.substr(0, key.find(':')), key.substr(key.find(':') + 1));

  if (suite.failures() > 0) {
    throw std::runtime_error(concat(suite.failures(), " of ", counted(suite.checks(), "check"),
                                    " failed. Any models and configs that they used are in ", suite.folder().string(),
                                    "."));
  }
  std::cout << arguments.input.string() << " passed " << counted(suite.checks(), "check") << ".\n";
}

}  // namespace gesso
