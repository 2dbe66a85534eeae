#pragma once

#include <string>
#include <vector>

#include "util/outcome.h"

namespace gesso {

/// Runs this program once for each rank, with these words as its command line, and waits for all of them. They meet
/// on loopback, get any signal that asks this process to stop, and die with it.
Outcome launch_ranks(int64_t ranks, std::vector<std::string> words);

}  // namespace gesso
