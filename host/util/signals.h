#pragma once

#include <chrono>
#include <exception>

namespace gesso {

/// Thrown to end the program with status 128 + signal, once all that must be saved has been.
struct Stopped : std::exception {
  explicit Stopped(int number) : signal(number) {}
  int signal;
};

/// From now on SIGINT, SIGTERM, SIGHUP and SIGUSR1 only ask the program to stop. A second SIGINT ends it at once.
/// Call it once, before any thread that computes is started.
void catch_stop_signals();

/// From that moment it is as if SIGTERM had come. A later call replaces it.
void stop_at(std::chrono::system_clock::time_point moment);
/// Whether that is why `stop_signal` gives one.
bool stopped_by_deadline();

/// The signal that has come, or 0.
int stop_signal();
inline bool stop_requested() { return stop_signal() != 0; }

/// Throws `Stopped` if a signal has come.
void stop_if_requested();

}  // namespace gesso
