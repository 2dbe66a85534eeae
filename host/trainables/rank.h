#pragma once

#include <cstdint>

namespace gesso {

/// A low-rank update is scaled by alpha / rank.
struct RankAndAlpha {
  int64_t rank = 0;
  double alpha = 0;

  static RankAndAlpha from_scale(int64_t rank, double scale) {
    return {rank, static_cast<float>(scale * static_cast<double>(rank))};  // files hold it in fp32 at best
  }

  bool operator==(const RankAndAlpha&) const = default;
};

struct RankCount : RankAndAlpha {
  int64_t layers = 0;
};

}  // namespace gesso
