#pragma once

#include "plan/run_time.h"

namespace gesso {

/// A sentence for each setting that would make the run much faster, with the gain. Each changes what the run makes,
/// so the plan takes none of them by itself.
std::vector<std::string> faster_settings(const Plan& plan, const OpenedModel& opened, const RunTime& time);

/// That steps read the model from its files, why, and the way out. Empty if they do not.
std::string disk_streaming(const Plan& plan, const OpenedModel& opened);

}  // namespace gesso
