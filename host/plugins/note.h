#pragma once

#include <string>
#include <vector>

#include "files/paths.h"

namespace gesso {

/// What a plugin's ELF note says about it.
struct PluginNote {
  std::string name, version;
  std::vector<std::string> components;  ///< as kind:name
  /// Why this Gesso cannot load it, and the way out. Empty if it can.
  std::string fault;
};

/// `name` stands in for the one that a damaged library lacks.
PluginNote parse_plugin_note(std::string_view bytes, const std::string& name);

/// Reads the file as data. None of its code runs.
PluginNote read_plugin_note(const fs::path& file);

}  // namespace gesso
