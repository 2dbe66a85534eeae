#pragma once

#include "plan/plan.h"

namespace gesso {

/// In bytes, at the run's fullest, and as if none of it were there yet.
struct DiskUse {
  int64_t checkpoints = 0, exports = 0, samples = 0, cache = 0;
};

DiskUse disk_use(const Plan& plan, const OpenedModel& opened);

/// Of one.
int64_t checkpoint_bytes(const Plan& plan);

/// An `Error` unless the run folder's disk has room for the checkpoints that are kept and one step's exports.
void require_run_space(const Plan& plan);
/// Many people set a length that they never mean to reach, so exports that pile up only get a warning.
void warn_of_filling_up(const Plan& plan);

}  // namespace gesso
