#include "files/disk_space.h"

#include <gesso/log.h>

#include <atomic>
#include <thread>

#include "util/signals.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

using namespace std::chrono_literals;

std::atomic<std::chrono::seconds> allowed_wait = 0s;
constexpr auto wait_after_signal = 10s;
constexpr auto longest_pause = 30s;

}  // namespace

void fail_on_file(std::string_view action, const fs::path& path, int code) {
  const std::string what = concat("Cannot ", action, " ", path.string(), ": ", std::generic_category().message(code));
  if (code == ENOSPC || code == EDQUOT) throw DiskFull(what + ". Free some space and run the command again.");
  fail(what, ". Check the path and its permissions.");
}

std::optional<int64_t> free_bytes(fs::path path) {
  std::error_code error;
  for (path = fs::absolute(path); !fs::exists(path, error) && path.has_relative_path();) path = path.parent_path();
  const fs::space_info space = fs::space(path, error);
  // Mounts of cloud storage report a size of 0.
  return error || space.capacity == 0 ? std::nullopt : std::optional(static_cast<int64_t>(space.available));
}

void set_disk_patience(std::chrono::seconds patience) { allowed_wait = patience; }

void retry_while_full(const fs::path& file, const std::function<void()>& write) {
  auto waited = 0s;
  auto waited_since_signal = 0s;
  const auto patient = [&] { return waited < allowed_wait.load() && waited_since_signal < wait_after_signal; };
  for (;;) {
    try {
      write();
      if (waited > 0s) log::info("There is room again, and " + file.string() + " is written.");
      return;
    } catch (const DiskFull&) {
      if (!patient()) {
        allowed_wait = 0s;
        throw;
      }
    }
    if (waited == 0s) {
      log::warn(concat("The disk is full, so ", file.string(), " cannot be written. Free some space there: nothing is ",
                       "lost yet, and Gesso tries again for ",
                       format_duration(static_cast<double>(allowed_wait.load().count())), "."));
    }
    for (const auto until = waited + std::clamp(waited / 2, 1s, longest_pause); waited < until && patient(); ++waited) {
      std::this_thread::sleep_for(1s);
      note_progress();
      if (stop_requested()) ++waited_since_signal;
    }
  }
}

}  // namespace gesso
