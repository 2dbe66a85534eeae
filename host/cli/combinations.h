#pragma once

#include <string>
#include <vector>

namespace gesso {

/// One value for each setting of a sweep.
struct Combination {
  std::vector<std::pair<std::string, std::string>> settings;  ///< keys, and values as --set takes them
  /// For its folder. It depends on these settings alone: not on their order or spelling, nor on the other combinations.
  std::string name;
};

/// From texts such as "adapter.rank=4,8". The last one's values change fastest.
std::vector<Combination> combinations_of(const std::vector<std::string>& varied);

}  // namespace gesso
