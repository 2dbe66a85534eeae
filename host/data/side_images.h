#pragma once

#include <map>
#include <unordered_set>

#include "config/dataset.h"
#include "data/listing.h"

namespace gesso {

/// OneTrainer keeps an image's mask beside it, with this after its name.
constexpr std::string_view mask_suffix = "-masklabel";

bool is_named_as_mask(const ListedFile& file);

/// Whether its `masks` are the folder of its images.
bool holds_own_masks(const Dataset& dataset);

/// Tells the masks and control images that trainers keep in a dataset from the images to train on. Each function
/// gives the reason to exclude a file, or an empty text.
class SideImages {
 public:
  SideImages(const Dataset& dataset, const std::vector<Dataset>& all);

  /// For the names and folders that are reserved for them.
  std::string by_name(const ListedFile& file);

  /// Needed by the two below.
  void add_image(const ListedFile& file);
  /// For an image with another's name and no image's extension, such as a.depth or a.png.bak.
  std::string by_extension(const ListedFile& file) const;
  /// For a_mask.png or masks/a.png beside a.png. Those could be subjects too, so ask only if there is no caption.
  std::string by_twin(const ListedFile& file) const;

 private:
  std::string by_folder(const fs::path& folder) const;

  fs::path path_;
  std::vector<const Dataset*> with_masks_;      ///< in a folder apart from these images
  std::map<std::string, std::string> folders_;  ///< with their reasons
  std::unordered_set<std::string> images_;      ///< the names and stems of those with an image's extension
};

}  // namespace gesso
