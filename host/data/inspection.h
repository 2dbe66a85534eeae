#pragma once

#include "data/listing.h"
#include "data/picture_codec.h"

namespace gesso {

/// What a file turned out to be.
struct Inspection {
  enum Verdict : uint8_t { picture, unusable, damaged };

  Verdict verdict = unusable;
  Size size;           ///< of a picture, as a viewer shows it
  std::string digest;  ///< of a picture's bytes
  std::string reason;  ///< for the others
  MaskTraits mask;     ///< if that was asked for
};

bool is_named_as_picture(const ListedFile& file);

/// Decodes each of a folder's files, on all cores. If that was slow, the results for good pictures are kept under
/// `cache_folder` until their files change. With `mask`, that layer of each is surveyed too.
std::vector<Inspection> inspect_files(const fs::path& folder, const std::vector<ListedFile>& files,
                                      const fs::path& cache_folder, std::optional<Layer> mask);

}  // namespace gesso
