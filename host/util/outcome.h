#pragma once

#include <cstdint>
#include <string>

namespace gesso {

enum Status : uint8_t { done = 0, failed = 1, refused = 2, first_signal = 128 };

/// How the program ends.
struct Outcome {
  int status = done;
  std::string message;  ///< an error to print, if there is one
};

/// Call it in a handler.
Outcome outcome_of_exception();

/// Prints the message and ends the process, without waiting for any thread.
[[noreturn]] void exit_with(const Outcome& outcome);

}  // namespace gesso
