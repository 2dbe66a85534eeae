#pragma once

#include <optional>

#include "util/size.h"

namespace gesso {

/// The size that an image trains at: the aspect nearest to its own, up to 4:1, among sizes whose area is close to
/// `resolution` squared and not above it. Sides are multiples of `multiple`, and of a coarser step (64 at a resolution
/// of 1024) so that there are few buckets.
///
/// Without `upscale`, a smaller image gets a bucket that fits inside it, or none if a side is less than one step.
std::optional<Size> choose_bucket(Size image, int64_t resolution, int64_t multiple, bool upscale);

/// The same without aspect ratio bucketing: a square of that side, rounded down to `multiple`.
std::optional<Size> choose_square(Size image, int64_t resolution, int64_t multiple, bool upscale);

/// Whether their aspects agree, but for rounding, so that one crop suits both.
bool same_shape(Size first, Size second);

/// How an image fills its bucket: it is scaled to cover it, cut, and perhaps mirrored.
struct Framing {
  Size scaled, bucket;
  Size cut;  ///< from the left and from the top, before mirroring
  bool mirrored = false;

  /// The same for the image as it is seen.
  Size seen_cut() const {
    return {.width = mirrored ? scaled.width - bucket.width - cut.width : cut.width, .height = cut.height};
  }
};

/// `place` runs from 0, at the left or the top, to 1.
Framing frame(Size image, Size bucket, double place = 0.5, bool mirrored = false);

}  // namespace gesso
