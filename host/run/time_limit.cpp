#include "run/time_limit.h"

#include <algorithm>

#include "util/signals.h"
#include "util/system.h"

namespace gesso {
namespace {

constexpr double slow_disk = 100e6;  // bytes a second
constexpr double safety_factor = 2, seconds_to_exit = 3;
constexpr std::chrono::years no_limit{10};

}  // namespace

// An end that has passed belongs to a job whose limit was raised.
TimeLimit::TimeLimit(int64_t checkpoint_bytes) : save_seconds_(static_cast<double>(checkpoint_bytes) / slow_disk) {
  const std::time_t end = std::strtoll(variable("SLURM_JOB_END_TIME").c_str(), nullptr, 10);
  if (end <= Clock::to_time_t(Clock::now()) || end > Clock::to_time_t(Clock::now() + no_limit)) return;
  end_ = Clock::from_time_t(end);
  // A guess must not take most of a short job.
  save_seconds_ = std::min(save_seconds_, std::chrono::duration<double>(*end_ - Clock::now()).count() / 10);
}

// The slow first steps are forgotten in time, and a large bucket's is not.
void TimeLimit::note_step(double seconds) {
  step_seconds_ = std::max(seconds, 0.95 * step_seconds_);
  stop_at(last_moment());
}

void TimeLimit::note_save(double seconds) {
  save_seconds_ = seconds;
  stop_at(last_moment());
}

void TimeLimit::note_export(double seconds) {
  export_seconds_ = seconds;
  stop_at(last_moment());
}

// The export comes last, and has no margin of its own: if it is cut off, nothing is lost.
TimeLimit::Clock::time_point TimeLimit::last_moment() const {
  const std::chrono::duration<double> needed(safety_factor * (step_seconds_ + save_seconds_) +
                                             export_seconds_.value_or(save_seconds_) + seconds_to_exit);
  return end_ ? *end_ - std::chrono::duration_cast<Clock::duration>(needed) : Clock::time_point::max();
}

}  // namespace gesso
