#include "data/in_parallel.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <optional>
#include <vector>

#include "util/progress.h"
#include "util/signals.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr unsigned most_threads = 8;
constexpr size_t at_a_time = 64;
constexpr double seconds_worth_remembering = 1;
constexpr double seconds_between_writes = 60;

void on_all_cores(size_t first, size_t end, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = first;
  std::vector<std::future<void>> threads(std::clamp(std::thread::hardware_concurrency(), 1U, most_threads));
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < end && !stop_requested(); i = next++, note_progress()) work(i);
    });
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace

void work_in_parallel(const std::string& label, size_t count, const std::function<void(size_t)>& work,
                      const std::function<void()>& remember) {
  const Stopwatch watch;
  Stopwatch since_write;
  std::optional<Progress> progress;
  for (size_t first = 0; first < count && !stop_requested(); first += at_a_time) {
    const size_t end = std::min(first + at_a_time, count);
    if (!progress && watch.seconds() > seconds_worth_remembering)
      progress.emplace(label, static_cast<int64_t>(first), static_cast<int64_t>(count));
    on_all_cores(first, end, work);
    if (progress) progress->advance("", static_cast<int64_t>(end - first));
    if (since_write.seconds() < seconds_between_writes) continue;
    remember();
    since_write = {};
  }
  if (watch.seconds() > seconds_worth_remembering) remember();
  stop_if_requested();
}

}  // namespace gesso
