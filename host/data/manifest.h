#pragma once

#include <functional>
#include <map>
#include <memory>

#include "config/dataset.h"
#include "data/listing.h"
#include "util/size.h"

namespace gesso {

/// A file that goes with an image of a dataset.
struct Partner {
  fs::path path;
  std::string digest;
  Size original, bucket;
  bool aligned = true;  ///< whether it shares that image's bucket and crop
};

/// An image of a dataset at one of its resolutions.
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
  std::vector<Partner> inputs;
  std::optional<Partner> inpaint_mask, rejected;
  bool lower_resolution = false;  ///< whether the manifest has it at a higher one too

  /// Only images that agree in these, and in their buckets, can share a micro-batch.
  std::vector<Size> input_sizes() const;
  /// With its inputs'.
  int64_t pixels() const;
};

/// What a model takes beside the text.
struct InputRules {
  enum Use : uint8_t { none, references, latents, pixels, inpainting } use = none;
  int64_t least = 0, most = 0;
  std::string model;  ///< for messages

  /// Such as "FLUX.1 dev takes 1 input image".
  std::string describe() const;
};

/// Every file in the datasets, used or excluded with a reason.
struct Manifest {
  /// By dataset, then by resolution. An image for validation is there at the highest only.
  std::vector<Image> images;
  std::vector<ExcludedFile> excluded;
  std::map<std::string, int64_t> numbered_folders;  ///< with the repeats that their names give

  /// Each dataset's at its highest resolution: what users count as its images.
  std::vector<std::reference_wrapper<const Image>> images_once() const;
};

struct ScanSettings {
  int64_t default_resolution = 0, size_multiple = 1;
  fs::path cache_folder;
  InputRules inputs;
};

/// The 10 of kohya's "10_name". More than three digits are a date.
std::optional<int64_t> leading_number(const std::string& folder);

/// Decodes the images and reads the captions. All that is damaged or missing is reported in one `Error`.
Manifest scan_datasets(const std::vector<Dataset>& datasets, const ScanSettings& settings);

}  // namespace gesso
