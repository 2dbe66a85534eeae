#pragma once

#include <optional>
#include <string>
#include <vector>

#include "files/paths.h"

namespace gesso {

/// How a caption becomes the texts that are trained on.
struct CaptionRules {
  std::string trigger;
  bool trigger_anywhere = false;
  enum Lines : uint8_t { joined, alternatives, first } lines = joined;
  bool shuffle = false;
  int64_t keep = 0;
  double dropout = 0, tag_dropout = 0;
};

/// Where captions are found. An empty text is "auto".
struct CaptionFiles {
  std::string extension, encoding, column;
  std::string table;  ///< a path, or "none"
  std::string missing, fallback;
};

struct Dataset {
  std::string key;  ///< as "data.0", for messages
  fs::path path;
  std::vector<int64_t> resolutions;  ///< rising; none is the model's
  bool buckets = true;               ///< if not, every image is cropped to a square
  std::optional<int64_t> repeats;
  bool subfolders = true, numbered_folders = true;
  bool only_numbered = false;  ///< whether the images are those directly in its numbered subfolders, as for kohya
  double min_resolution = 0;
  int64_t min_side = 0;
  bool upscale = true, random_crop = false, flip = false;
  bool excludes_damaged = false;
  double weight = 1;
  bool regularize = false;
  fs::path masks;
  bool alpha_mask = false;
  std::vector<fs::path> inputs;
  double input_dropout = 0;
  fs::path inpaint_masks, rejected;
  double holdout = 0;
  CaptionRules captions;
  CaptionFiles caption_files;

  int64_t largest_resolution(int64_t of_model) const { return resolutions.empty() ? of_model : resolutions.back(); }

  /// Those of `masks`, `inputs`, `inpaint_masks` and `rejected` that are set, each with that key.
  std::vector<std::pair<std::string, fs::path>> side_folders() const;
};

class Options;
struct Table;

/// From one of the config's [[data]] tables, and its checked options.
Dataset dataset_from(const Table& table, const Options& options);

}  // namespace gesso
