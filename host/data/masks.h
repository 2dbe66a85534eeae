#pragma once

#include <span>

#include "data/inspection.h"
#include "data/manifest.h"

namespace gesso {

/// Ends the digest of a mask that is read as `Layer::mask`. So the cache keeps it apart from the same file as it is
/// seen.
constexpr std::string_view repainted_mark = "+mask";

/// A dataset's masks: files, or its images' transparency.
class Masks {
 public:
  /// `beside` are the masks among its images.
  Masks(const Dataset& dataset, std::vector<ListedFile> beside, const fs::path& cache_folder,
        std::vector<ExcludedFile>& excluded);

  /// Returns what is wrong with its mask, if anything is.
  std::string attach(Image& image, const ListedFile& file, const Inspection& found);

  /// Warns of masks that do nothing, or perhaps not what was meant. `images` are all that the dataset gives.
  void report(std::span<const Image> images, std::vector<ExcludedFile>& excluded) const;

 private:
  struct File {
    std::string path;
    Inspection found;
    bool used = false;
  };

  void apply(Image& image, const std::string& source, const MaskTraits& traits);
  std::string why_none_applies() const;

  const Dataset& dataset_;
  bool beside_;
  std::map<std::string, File> files_;  ///< by the stem of their images
  std::vector<std::string> dark_, black_on_clear_;
};

}  // namespace gesso
