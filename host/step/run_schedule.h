#pragma once

#include <gesso/scheduler.h>

#include "config/config.h"

namespace gesso {

/// What depends on the number of an optimizer step. Steps count from 1.
struct RunSchedule {
  int64_t steps = 0, steps_per_epoch = 1, warmup = 0;
  Chosen<Scheduler> scheduler;
  double peak = 0, final = 0;

  /// The learning rate, for `optimizer.lr` or for another peak, of which the final rate keeps its share.
  double rate(int64_t step) const { return rate(step, peak); }
  double rate(int64_t step, double own_peak) const {
    const Schedule schedule{.done = step - 1,
                            .total = steps,
                            .warmup = warmup,
                            .peak = own_peak,
                            .final = final > 0 ? final * (own_peak / peak) : 0};
    return scheduler.component->rate(schedule, scheduler.options);
  }

  double rate(int64_t step, const Trainable& one) const {
    return static_cast<double>(step - 1) < one.share * static_cast<double>(steps) ? rate(step, one.rate) : 0;
  }

  int64_t next(const Interval& every, int64_t step) const { return every.next(step, steps_per_epoch); }

  /// Whether something that recurs is due after this step. Everything is due after the last.
  bool due(const Interval& every, int64_t step) const { return step == steps || step == next(every, step - 1); }
};

}  // namespace gesso
