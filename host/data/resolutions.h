#pragma once

#include "data/manifest.h"

/// Files are read, paired and held out once, at their dataset's highest resolution. The others are added last.
namespace gesso {

/// A reference of another shape shares no crop with its target, so it keeps its aspect even beside a square.
Size bucket_beside(Size target, const Partner& partner, int64_t resolution, int64_t multiple);

/// Gives the image and its partners their buckets. False if it is too small for one.
bool fit_to_resolution(Image& image, int64_t resolution, int64_t multiple);

/// The result is that of one dataset for each resolution, in rising order.
void add_lower_resolutions(Manifest& manifest, int64_t multiple);

}  // namespace gesso
