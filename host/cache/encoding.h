#pragma once

#include "cache/encoder_cache.h"
#include "memory/loaded.h"
#include "parallel/world.h"

namespace gesso {

/// How many of the entries that are there get their checksums compared. Every later read compares them too.
enum class Verify : bool { first_gibibyte, all };

/// Encodes what the cache lacks, with one encoder loaded at a time and only if it is needed. On a CPU each item is
/// encoded alone, so its bits do not depend on its neighbours. All ranks call it, and share the work. Returns how many
/// entries this one made.
int64_t fill_cache(const Execution& execution, World& world, const OpenedModel& opened, const EncoderCache& encoded,
                   const Demand& demand, Verify verify);

/// Warns of the captions and prompts that each encoder does not read to their end.
void report_cut_texts(const DataPlan& data, const OpenedModel& opened, const EncoderCache& encoded);

/// How a network that is not in training is held.
Placement encoder_placement(const Execution& execution, Role role, at::Device device);

}  // namespace gesso
