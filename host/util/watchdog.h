#pragma once

#include <chrono>
#include <string>
#include <thread>

namespace gesso {

/// Tells the watchdog that something got done. Any thread may call it.
void note_progress();

/// The same, and names what the program is doing from now on, as in "loading the model".
void note_activity(const std::string& activity);

/// Since the last of those.
std::chrono::duration<double> time_without_progress();
std::string current_activity();

/// While it lives, a phase that makes no progress for `patience` says where it is, and again each time that doubles.
class Watchdog {
 public:
  explicit Watchdog(std::chrono::duration<double> patience = std::chrono::minutes(1));

 private:
  std::jthread thread_;
};

}  // namespace gesso
