#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/run_folder.h"
#include "plan/plan.h"
#include "report/trackers.h"

namespace gesso {

/// Encodes, loads the model and trains to the end. When the device runs out of memory, or the cache lacks an entry,
/// the model is unloaded, the plan is tightened or the cache filled, and the run goes on from its last step.
/// Only rank 0 has the folder.
void train_with_recovery(Plan plan, const OpenedModel& opened, World& world, RunFolder* folder,
                         const Trackers& trackers, std::optional<Checkpoint> from, Catalog& catalog);

inline int64_t steps_done(const std::optional<Checkpoint>& checkpoint) {
  return checkpoint ? checkpoint->state().step : 0;
}

}  // namespace gesso
