#pragma once

#include "data/image_codec.h"
#include "data/listing.h"

namespace gesso {

/// What a file turned out to be.
struct Inspection {
  enum Verdict : uint8_t { image, unusable, damaged };

  Verdict verdict = unusable;
  Size size;           ///< of an image, as a viewer shows it
  std::string digest;  ///< of an image's bytes
  std::string reason;  ///< for the others
  MaskTraits mask;     ///< if that was asked for
};

bool is_named_as_image(const ListedFile& file);

/// Decodes it, and remembers nothing.
Inspection inspect_file(const fs::path& file);

/// Decodes each of a folder's files, on all cores. If that was slow, the results for good images are kept under
/// `cache_folder` until their files change. With `mask`, that layer of each is surveyed too.
std::vector<Inspection> inspect_files(const fs::path& folder, const std::vector<ListedFile>& files,
                                      const fs::path& cache_folder, std::optional<Layer> mask);

}  // namespace gesso
