#pragma once

#include <gesso/component.h>

#include <map>
#include <memory>

#include "files/paths.h"

namespace gesso {

/// Runs a plugin's entry, and returns its components by kind:name. They must be those that its note lists.
std::map<std::string, std::unique_ptr<Component>> load_components(const fs::path& file,
                                                                  const std::vector<std::string>& listed);

}  // namespace gesso
