#pragma once

#include "hub/outgoing.h"

namespace gesso {

/// Puts a file's bytes into a repository's large-file storage, unless they are there. Only a commit makes them show.
void store_in_lfs(const std::string& id, const Outgoing& file, const std::string& sha256);

}  // namespace gesso
