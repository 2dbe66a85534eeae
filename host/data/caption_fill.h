#pragma once

#include "config/dataset.h"
#include "hub/vision.h"

namespace gesso {

struct FillCounts {
  int64_t written = 0;
  int64_t kept = 0, empty = 0;      ///< captions that were there; how many of those are empty
  std::vector<std::string> failed;  ///< the images that still have none
};

/// Writes a file beside each image that has no caption, as soon as the server has answered. They are one change to
/// undo. `counts` holds what was done, also if it throws.
void fill_captions(const std::vector<Dataset>& datasets, VisionServer& server, FillCounts& counts);

}  // namespace gesso
