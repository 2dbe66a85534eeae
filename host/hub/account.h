#pragma once

#include <string>

#include "files/paths.h"

/// Which hub is meant and who asks, by huggingface_hub's variables.
namespace gesso {

fs::path hub_home();

/// Without a final slash.
std::string hub_endpoint();

/// Empty if there is none.
std::string hub_token();

bool hub_is_offline();

}  // namespace gesso
