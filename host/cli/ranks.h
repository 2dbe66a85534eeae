#pragma once

#include "cli/commands.h"
#include "parallel/world.h"
#include "report/trackers.h"

namespace gesso {

using RankWork = std::function<void(Config config, const std::shared_ptr<World>& world)>;

/// Reads the config, and runs `work` on every rank that it or the environment asks for. With several, it never returns.
void on_all_ranks(const Arguments& arguments, Catalog& catalog, const RankWork& work);

/// For the one process that reports on a run.
Trackers trackers_for(const Config& config, Catalog& catalog);

}  // namespace gesso
