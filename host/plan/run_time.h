#pragma once

#include "plan/step_time.h"

namespace gesso {

/// A whole run's seconds, with an empty cache.
struct RunTime {
  bool measured = false;  ///< whether an earlier run's pace has corrected the calculation
  double step = 0;        ///< the mean one
  double starting = 0, encoding = 0, steps = 0, validation = 0, sampling = 0, saving = 0;

  double total() const { return starting + encoding + steps + validation + sampling + saving; }
  /// For a run that resumes with that share of its steps done, and so has its cache.
  double left_after(double done) const { return starting + (1 - done) * (total() - starting - encoding); }
};

RunTime run_time(const Plan& plan, const OpenedModel& opened);

}  // namespace gesso
