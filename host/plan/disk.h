#pragma once

#include "plan/plan.h"

namespace gesso {

/// In bytes, at the run's fullest, and as if none of it were there yet.
struct DiskUse {
  int64_t checkpoints = 0, exports = 0, samples = 0, cache = 0;
};

DiskUse disk_use(const Plan& plan, const OpenedModel& opened);

/// What a whole run encodes.
struct CacheEntries {
  int64_t images = 0, texts = 0;
  int64_t pixels = 0, original_pixels = 0;  ///< of those images, and of the files that are read for them
  int64_t image_bytes = 0;
};

CacheEntries cache_entries(const Plan& plan);

/// How often something recurs in the run. Everything is due after the last step.
int64_t times_due(const Plan& plan, const Interval& every);
/// With the one before the first step.
inline int64_t sample_rounds(const Plan& plan) { return times_due(plan, plan.config.sample.every) + 1; }

/// Of one step's.
int64_t export_bytes(const Plan& plan);
/// Of one.
int64_t checkpoint_bytes(const Plan& plan);

/// An `Error` unless the run folder's disk has room for the checkpoints that are kept and one step's exports.
void require_run_space(const Plan& plan);
/// Many people set a length that they never mean to reach, so exports that pile up only get a warning.
void warn_of_filling_up(const Plan& plan);

}  // namespace gesso
