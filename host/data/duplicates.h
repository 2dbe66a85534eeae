#pragma once

#include "data/manifest.h"

namespace gesso {

struct Duplicate {
  const Image* original = nullptr;  ///< null if it is none
  bool exact = false;               ///< whether the files have the same bytes
};

/// One for each image. Of those that are alike, the original has the most pixels, then the largest file, then the
/// shortest path. If decoding them was slow, their fingerprints are kept under `cache_folder`.
std::vector<Duplicate> find_duplicates(const std::vector<const Image*>& images, const fs::path& cache_folder);

}  // namespace gesso
