#pragma once

#include <gesso/api.h>

namespace gesso {

/// What some work asks of a device.
struct Load {
  double products = 0, attention = 0, convolutions = 0;  ///< in FLOPs
  double bytes = 0, tensors = 0;  ///< that it allocates, which stand for its traffic and launches

  double flops() const { return products + attention + convolutions; }

  friend Load operator+(const Load& a, const Load& b) {
    return {a.products + b.products, a.attention + b.attention, a.convolutions + b.convolutions, a.bytes + b.bytes,
            a.tensors + b.tensors};
  }
  friend Load operator*(double n, const Load& a) {
    return {n * a.products, n * a.attention, n * a.convolutions, n * a.bytes, n * a.tensors};
  }
  friend Load operator-(const Load& a, const Load& b) { return a + -1 * b; }
};

/// What the `MetaTrace` has counted since its last restart.
GESSO_API Load traced_load();

}  // namespace gesso
