#pragma once

#include "plan/plan.h"

namespace gesso {

/// What plan.json holds and `gesso plan --json` prints. `resumes_at` is the number of steps already done.
Json plan_json(const Plan& plan, const OpenedModel& opened, Catalog& catalog, int64_t resumes_at);

/// A family's wrap classes and exclusions.
Json sharding_json(const Family& family);

}  // namespace gesso
