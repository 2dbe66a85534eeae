#pragma once

#include <gesso/component.h>

#include <cstdint>

namespace gesso {

/// Where a run stands. Everything is counted in optimizer steps, so ranks and accumulation play no part.
struct Schedule {
  int64_t done = 0;  ///< steps before this one: 0 for the first
  int64_t total = 0;
  int64_t warmup = 0;
  double peak = 0;   ///< the rate after warm-up
  double final = 0;  ///< the rate when `done` reaches `total`, for schedules that decay
};

class GESSO_API Scheduler : public Component {
 public:
  /// The learning rate, as a pure function of its arguments, warm-up included. The host asks in any order.
  virtual double rate(const Schedule& schedule, const Options& options) const = 0;
};

}  // namespace gesso
