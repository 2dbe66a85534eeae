#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "files/descriptor.h"

namespace gesso {

/// Starts this same program, without a shell and in a session of its own, so that it outlives this process.
pid_t start_gesso(std::vector<std::string> words, const Descriptor& output, const Descriptor& errors);

struct Printed {
  int status = 0;  ///< as a shell gives it
  std::string output, errors;
};

/// Runs it to its end, which a stop signal to this process brings on.
Printed run_gesso(std::vector<std::string> words);

/// The same, but it writes to this process's standard error as it goes, and only its output is kept.
Printed run_gesso_aloud(std::vector<std::string> words);

/// As a shell gives it.
int exit_status(int wait_status);

/// The last bytes of a file, from the start of a line. Empty if there is no such file.
std::string tail_of(const fs::path& file, int64_t bytes);

/// The message of the last error in what Gesso printed, or nothing.
std::string last_error(const std::string& printed);

}  // namespace gesso
