#pragma once

#include <map>
#include <unordered_set>

#include "config/dataset.h"
#include "data/listing.h"

namespace gesso {

/// OneTrainer keeps an image's mask beside it, with this after its name.
constexpr std::string_view mask_suffix = "-masklabel";

bool is_named_as_mask(const ListedFile& file);
/// The stem of the image that a mask is for: its own, without any such suffix.
std::string masked_stem(const ListedFile& mask);

/// Whether it is the folder of the dataset's images.
bool is_own_folder(const Dataset& dataset, const fs::path& folder);
inline bool holds_own_masks(const Dataset& dataset) { return is_own_folder(dataset, dataset.masks); }

/// Tells the masks and control images that trainers keep in a dataset from the images to train on. Each function
/// gives the reason to exclude a file, or an empty text.
class SideImages {
 public:
  SideImages(const Dataset& dataset, const std::vector<Dataset>& all);

  /// Whether it lies in one of the dataset's own side folders, where `Partners` accounts for it.
  bool is_partner(const ListedFile& file) const;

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
  std::vector<std::pair<fs::path, std::string>> side_folders_;  ///< apart from these images, with their reasons
  std::vector<std::string> own_folders_;        ///< the starts of the names in those that are this dataset's
  std::map<std::string, std::string> folders_;  ///< with their reasons
  std::unordered_set<std::string> images_;      ///< the names and stems of those with an image's extension
};

}  // namespace gesso
