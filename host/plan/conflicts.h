#pragma once

#include <gesso/strategy.h>

#include "config/config.h"

/// Which settings for memory, ranks and compiling cannot hold together.
namespace gesso {

/// An `Error` that names both.
void check_settings(const Config& config);

/// Why a strategy with these traits cannot run the config. Empty if it can.
std::string obstacle(const Config& config, const StrategyTraits& traits);

/// The config's strategies that can run there, the best first. An `Error` if there are none.
std::vector<Chosen<Strategy>> usable_strategies(const Config& config, const Platform& platform);

/// Adapters are never sharded, so any optimizer does for them.
bool optimizer_takes_shards(const Config& config);

}  // namespace gesso
