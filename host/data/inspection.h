#pragma once

#include "data/listing.h"
#include "util/size.h"

namespace gesso {

/// What a file turned out to be.
struct Inspection {
  enum Verdict : uint8_t { picture, unusable, damaged };

  Verdict verdict = unusable;
  Size size;           ///< of a picture, as a viewer shows it
  std::string digest;  ///< of a picture's bytes
  std::string reason;  ///< for the others
};

/// Decodes each of a folder's files, on all cores. If that was slow, the results for good pictures are kept under
/// `cache_folder` until their files change, apart for each `part` of a folder.
std::vector<Inspection> inspect_files(const fs::path& folder, const std::vector<ListedFile>& files,
                                      const fs::path& cache_folder, const std::string& part = "");

}  // namespace gesso
