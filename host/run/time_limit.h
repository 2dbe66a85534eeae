#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

namespace gesso {

/// Under Slurm, asks the run to stop early enough for one more step, a save and an export before the job's time is up.
class TimeLimit {
 public:
  /// Until a save has been timed, it is judged by what this rank writes.
  explicit TimeLimit(int64_t checkpoint_bytes);

  void note_step(double seconds);
  void note_save(double seconds);
  /// Until one has been timed, it is taken to be as slow as a save.
  void note_export(double seconds);

 private:
  using Clock = std::chrono::system_clock;

  Clock::time_point last_moment() const;

  std::optional<Clock::time_point> end_;
  double step_seconds_ = 0, save_seconds_;
  std::optional<double> export_seconds_;
};

}  // namespace gesso
