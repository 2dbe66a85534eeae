#pragma once

#include "data/data_plan.h"
#include "data/variants.h"

namespace gesso {

/// The form that one use of an image takes.
struct Use : View {
  std::string caption;
  bool without_source = false;  ///< whether its input's latents are zeroed
};

Use use_of(const DataPlan& data, const Draw& draw);

/// What must be in the cache. It may name a thing twice.
struct Demand {
  std::vector<std::pair<const Image*, Framing>> images;
  std::vector<InputImage> inputs;
  std::map<Text, std::string> texts;  ///< with where each comes from
};

/// Every variant of every image and caption, and the prompts.
Demand whole_demand(const DataPlan& data);

/// Enough for the steps after `step`, up to `last`.
Demand demand_between(const DataPlan& data, int64_t step, int64_t last);

}  // namespace gesso
