#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "files/paths.h"

/// After a fatal error on the GPU, the run folder says what to do without, a line each. Where no kernel can be blamed
/// yet, it says to wait for each one for a while, so that the next such error shows which it is.
namespace gesso {

struct FatalError {
  std::string kernel;    ///< that was being awaited, if any
  std::string strategy;  ///< that replays whole micro-batches, if one does
  int64_t step = 0;      ///< the last that was finished
};

/// Returns a sentence for the error's message.
std::string note_fatal_error(const fs::path& run_folder, const FatalError& error);

/// Names of kernels and of strategies. Each gets a line in the log.
std::vector<std::string> read_suspects(const fs::path& run_folder);

/// Every kernel is to be awaited in the steps up to this one. 0 for none.
int64_t last_awaited_step(const fs::path& run_folder);

}  // namespace gesso
