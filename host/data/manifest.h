#pragma once

#include <map>
#include <memory>

#include "config/dataset.h"
#include "data/listing.h"
#include "util/size.h"

namespace gesso {

struct Image {
  fs::path path;
  std::shared_ptr<const Dataset> dataset;
  std::string digest;       ///< of the file
  std::string caption;      ///< its lines, as they were written
  bool has_caption = true;  ///< if not, `captions.missing` gave it that one
  Size original, bucket;
  int64_t repeats = 1;            ///< 0 if it is for validation
  std::string mask, mask_digest;  ///< of a separate file, if it has one
  bool masked = false;            ///< whether a mask, of either sort, weights its loss
};

/// Every file in the datasets, used or excluded with a reason.
struct Manifest {
  std::vector<Image> images;
  std::vector<ExcludedFile> excluded;
  std::map<std::string, int64_t> numbered_folders;  ///< with the repeats that their names give
};

struct ScanSettings {
  int64_t default_resolution = 0, size_multiple = 1;
  fs::path cache_folder;
};

/// The 10 of kohya's "10_name". More than three digits are a date.
std::optional<int64_t> leading_number(const std::string& folder);

/// Decodes the images and reads the captions. All that is damaged or missing is reported in one `Error`.
Manifest scan_datasets(const std::vector<Dataset>& datasets, const ScanSettings& settings);

}  // namespace gesso
