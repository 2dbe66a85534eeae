#pragma once

#include "plan/step_time.h"

namespace gesso {

/// Keeps a run's pace in the user's cache folder, so that later plans for the model and the device are measured.
class PaceRecorder {
 public:
  PaceRecorder(const Plan& plan, const OpenedModel& opened)
      : plan_(plan), time_(plan, opened.network(Role::denoiser)) {}

  /// After each step. `typical` is whether it met no new shape. It writes ever less often, and after the last step.
  void add(int64_t step, double seconds, bool typical);

 private:
  const Plan& plan_;
  StepTime time_;
  int64_t steps_ = 0;
  std::vector<double> typical_, others_;  ///< measured over calculated seconds
};

}  // namespace gesso
