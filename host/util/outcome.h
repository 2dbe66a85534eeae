#pragma once

#include <cstdint>
#include <exception>
#include <functional>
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

/// Has `exit_with` call this, on whichever thread that runs. It must not throw.
void before_exit(std::function<void(const Outcome&)> listener);

/// While it lives, an exception that would abort the program goes to `last_word` first. One exists at a time.
class BeforeAbort {
 public:
  explicit BeforeAbort(std::function<void(const std::exception&)> last_word);
  ~BeforeAbort();
  BeforeAbort(const BeforeAbort&) = delete;
  BeforeAbort& operator=(const BeforeAbort&) = delete;
};

/// Prints the message, unless it has been, and ends the process without waiting for any thread.
[[noreturn]] void exit_with(Outcome outcome, bool printed = false);

}  // namespace gesso
