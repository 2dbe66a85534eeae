#pragma once

#include <string>

namespace gesso {

/// Which fast paths this process has taken so far, and why it has not taken others. It may be empty.
std::string fast_paths_text();

}  // namespace gesso
