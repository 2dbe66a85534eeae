#pragma once

#include <cstdint>
#include <vector>

namespace gesso {

struct Tokens {
  std::vector<int64_t> ids;  ///< cut and padded to the encoder's length
  bool cut = false;          ///< whether text was lost
};

}  // namespace gesso
