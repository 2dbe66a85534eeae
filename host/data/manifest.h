#pragma once

#include "config/config.h"

namespace gesso {

struct Picture {
  fs::path path;
  std::string caption;
  Size original, bucket;
  int64_t repeats = 1;  ///< 0 if it is held out
  CaptionRules captions;
  double weight = 1;
  bool regularizes = false;
  fs::path mask;  ///< empty for none, and `path` for its own transparency
};

struct ExcludedFile {
  fs::path path;
  std::string reason;
};

/// Every file in the datasets, used or excluded with a reason.
struct Manifest {
  std::vector<Picture> pictures;
  std::vector<ExcludedFile> excluded;
};

/// Reads headers and captions. Every damaged picture and missing caption is reported in one `Error`.
Manifest scan_datasets(const std::vector<Dataset>& datasets, int64_t default_resolution, int64_t size_multiple);

/// Throws that `Error`, if there are any. Each problem is a line that starts with a path.
void report_data_problems(const std::vector<std::string>& problems);

}  // namespace gesso
