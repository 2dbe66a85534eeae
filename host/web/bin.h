#pragma once

#include "web/roots.h"

/// Removed runs. Each root has a hidden folder for them, which only the user ever empties.
namespace gesso::web {

bool is_in_bin(const fs::path& path);

/// Returns its new place. A `Refusal` if the folder is in use, is or holds a root, or holds what Gesso did not write.
fs::path move_to_bin(const Roots& roots, const fs::path& run);

/// Each has its "path", "name", where it came "from" and when it was "removed". The newest comes first.
Json list_bin(const Roots& roots);

/// Returns its place, which has a number if another run has taken the old one.
fs::path put_back(const Roots& roots, const fs::path& removed);

}  // namespace gesso::web
