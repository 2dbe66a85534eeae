#pragma once

#include <string>
#include <vector>

#include "files/paths.h"

/// After a fatal error on the GPU, the run folder names what was running, a line each, and a resume does without it.
namespace gesso {

/// Returns a sentence for the error's message.
std::string note_suspect(const fs::path& run_folder, const std::string& suspect);

/// Names of kernels and of strategies. Each gets a line in the log.
std::vector<std::string> read_suspects(const fs::path& run_folder);

}  // namespace gesso
