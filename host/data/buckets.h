#pragma once

#include <optional>

#include "util/size.h"

namespace gesso {

/// The size that a picture trains at: the aspect nearest to its own, up to 4:1, among sizes whose area is close to
/// `resolution` squared and not above it. Sides are multiples of `multiple`, and of a coarser step (64 at a resolution
/// of 1024) so that there are few buckets.
///
/// Without `upscale`, a smaller picture gets a bucket that fits inside it, or none if a side is less than one step.
std::optional<Size> choose_bucket(Size picture, int64_t resolution, int64_t multiple, bool upscale);

/// Where a bucket lies in a picture that is scaled to cover it: the pixels cut from the left and from the top.
Size crop_offset(Size picture, Size bucket);

}  // namespace gesso
