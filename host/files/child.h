#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "files/descriptor.h"

namespace gesso {

/// Starts this same program, without a shell and in a session of its own, so that it outlives this process.
pid_t start_gesso(std::vector<std::string> words, const Descriptor& output, const Descriptor& errors);

/// As a shell gives it.
int exit_status(int wait_status);

/// The last bytes of a file, from the start of a line. Empty if there is no such file.
std::string tail_of(const fs::path& file, int64_t bytes);

/// The message of the last error in what Gesso printed, or nothing.
std::string last_error(const std::string& printed);

}  // namespace gesso
