#include "hub/retry.h"

#include <gesso/error.h>
#include <gesso/log.h>

#include <algorithm>
#include <atomic>
#include <set>
#include <thread>

#include "util/progress.h"
#include "util/signals.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int most_retries = 5;
constexpr int64_t longest_back_off = 8, longest_wait = 900;

/// A machine that has never reached the hub is taken to be offline, and is told so at once.
std::atomic<bool> has_answered = false;

bool may_pass(const HttpResponse& response) {
  const bool is_busy = response.status == 409 && response.body.find("in progress") != std::string::npos;
  return is_busy || response.lost || (response.unreachable && has_answered) ||
         std::set<int64_t>{408, 429, 500, 502, 503, 504}.contains(response.status);
}

/// RateLimit is like `"api";r=0;t=55`, and comes with every answer. Its seconds are rounded down.
int64_t seconds_asked_for(const HttpResponse& response) {
  const auto limit = response.headers.find("ratelimit");
  if (response.status != 429 || limit == response.headers.end()) return response.retry_after;
  for (const std::string& field : split(limit->second, ";,")) {
    if (field.starts_with("t="))
      return std::max(response.retry_after, std::min<int64_t>(std::strtoll(&field[2], nullptr, 10), 1 << 30) + 1);
  }
  return response.retry_after;
}

}  // namespace

bool Retry::after(const HttpResponse& response) {
  if (response.status != 0) has_answered = true;
  if (!may_pass(response) || failures_ == most_retries) return false;
  const auto pause =
      static_cast<double>(std::max(seconds_asked_for(response), std::min(int64_t{1} << failures_++, longest_back_off)));
  const std::string why = response.failure.empty() ? concat("status ", response.status) : response.failure;
  if (pause > longest_wait)
    fail("Cannot ", what_, ": the hub answers ", why, ", and asks for a wait of ", format_duration(pause),
         ". Try again then.");
  log::warn(
      concat("Cannot ", what_, " (", why, "). Trying again in ", pause, " s (", failures_, " of ", most_retries, ")."));
  for (const Stopwatch waited; waited.seconds() < pause; std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    stop_if_requested();
    note_progress();
  }
  return true;
}

}  // namespace gesso
