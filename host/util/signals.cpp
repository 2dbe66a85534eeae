#include "util/signals.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

namespace gesso {
namespace {

using WallClock = std::chrono::system_clock;

std::atomic<int> received = 0;
std::atomic<WallClock::time_point> deadline = WallClock::time_point::max();
std::atomic<bool> deadline_met = false;

void note_signal(int number) { received = number; }

/// oneDNN's AVX-512 product points the stack at a buffer on the heap, so a handler that ran on its thread would
/// overwrite what lies below that buffer. Hence the handlers get an idle thread, and all later ones block the signals.
void leave_signals_to_own_thread() {
  std::thread([] {
    for (;;) pause();
  }).detach();
  sigset_t stops;
  sigemptyset(&stops);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGUSR1}) sigaddset(&stops, number);
  pthread_sigmask(SIG_BLOCK, &stops, nullptr);
}

}  // namespace

void catch_stop_signals() {
  leave_signals_to_own_thread();
  struct sigaction action = {};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);  // job schedulers may send several
  sigaction(SIGUSR1, &action, nullptr);  // and this one as an early warning
  struct sigaction hangup = {};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);  // under nohup the run goes on
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  sigaction(SIGINT, &action, nullptr);
  // With `gesso train | tee`, Ctrl-C ends the reader first. That must not prevent the save.
  action.sa_handler = SIG_IGN;
  action.sa_flags = 0;
  sigaction(SIGPIPE, &action, nullptr);
}

void stop_at(WallClock::time_point moment) { deadline = moment; }

bool stopped_by_deadline() { return deadline_met; }

int stop_signal() {
  if (received == 0 && WallClock::now() >= deadline.load()) {
    deadline_met = true;
    received = SIGTERM;
  }
  return received;
}

void stop_if_requested() {
  if (stop_requested()) throw Stopped(received);
}

}  // namespace gesso
