#pragma once

#include "data/variants.h"
#include "plan/plan.h"

namespace gesso {

/// The form that one use of an image takes.
struct Use {
  Framing framing;
  std::string caption;
};

Use use_of(const Plan& plan, const Draw& draw);

/// What must be in the cache. It may name a thing twice.
struct Demand {
  std::vector<std::pair<const Image*, Framing>> images;
  std::map<std::string, std::string> texts;  ///< with where each comes from
};

/// Every variant of every image and caption, and the prompts.
Demand whole_demand(const Plan& plan);

/// What a run needs when it has done `step` updates: all of it, or with `cache.fill = "on_demand"`, enough to reach its
/// next checkpoint.
Demand demand_after(const Plan& plan, int64_t step);

}  // namespace gesso
