#pragma once

#include "plugins/catalog.h"

namespace gesso {

/// Runs a plugin's entry, and returns its components by kind:name. They must be those that its note lists.
std::map<std::string, std::unique_ptr<Component>> load_components(const Plugin& plugin, HostOptions host_options);

}  // namespace gesso
