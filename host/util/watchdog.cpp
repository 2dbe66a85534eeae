#include "util/watchdog.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "util/text.h"

namespace gesso {
namespace {

using Clock = std::chrono::steady_clock;

std::atomic<Clock::time_point> last_progress = Clock::now();
std::mutex activity_mutex;
std::string named_activity = "starting";

}  // namespace

void note_progress() { last_progress = Clock::now(); }

void note_activity(const std::string& activity) {
  const std::scoped_lock lock(activity_mutex);
  named_activity = activity;
  note_progress();
}

std::chrono::duration<double> time_without_progress() { return Clock::now() - last_progress.load(); }

std::string current_activity() {
  const std::scoped_lock lock(activity_mutex);
  return named_activity;
}

Watchdog::Watchdog(std::chrono::duration<double> patience)
    : thread_([patience](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any wake;
        for (auto limit = patience; !wake.wait_for(lock, stop, patience / 10, [&] { return stop.stop_requested(); });) {
          const auto idle = time_without_progress();
          if (idle < patience) limit = patience;
          if (idle < limit) continue;
          log::warn(
              concat("Still ", current_activity(), ", with no progress for ", format_duration(idle.count()), "."));
          limit *= 2;
        }
      }) {}

}  // namespace gesso
