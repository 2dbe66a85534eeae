#pragma once

#include <gesso/runtime/network.h>

#include "config/config.h"

/// Which weights are sharded, and which of their rows each rank holds.
namespace gesso {

struct Sharding {
  int64_t ranks = 1;  ///< that hold one copy of the model between them; 1 for DDP
  std::vector<std::string> wrap, exclude;
  bool reshard = true;  ///< whether a block is freed after forward, and gathered again for backward
};

/// As the config and the family say, but for `ranks`, which the plan decides. It is an `Error` if a class matches
/// nothing.
Sharding sharding_for(const Config& config, const Network& denoiser);

/// Weights that are gathered as one.
using Unit = std::vector<WeightState*>;

/// First the weights outside all wrapped blocks, then those of each such block. What is excluded is in none.
std::vector<Unit> sharded_units(const Network& network, const Sharding& sharding);

/// A run of a tensor's first axis.
struct Rows {
  int64_t first = 0, count = 0;
  int64_t most = 0;   ///< that any rank has; rank 0 comes closest, and the last ones may have none
  int64_t whole = 0;  ///< of all ranks
};

/// Shards start at multiples of `shard_alignment` values, so block-wise optimizer state is the same on any number.
Rows rows_of(const Shape& shape, int64_t rank, int64_t ranks);

}  // namespace gesso
