#include "fuzz.h"
#include "plugins/note.h"

void fuzz(std::string_view input) {
  const gesso::PluginNote note = gesso::parse_plugin_note(input, "input");
  require(!note.fault.empty() || input.find("Gesso") != std::string_view::npos);
}
