#pragma once

#include <optional>
#include <string>
#include <vector>

#include "files/paths.h"
#include "plan/speeds.h"

namespace gesso {

/// What this machine knows of how fast one model trains on one device.
struct PaceRecord {
  /// The seconds of one run's steps.
  struct Run {
    double calculated = 0, measured = 0;
  };

  fs::path file;          ///< empty for a device that is not here
  Speeds speeds;          ///< from which the steps are calculated
  std::vector<Run> runs;  ///< the newest last

  /// Measured over calculated, in the run whose steps are most like this one. 1 without any.
  double correction(double calculated) const;

  /// Adds a run to the file, in place of any like it. A failure is only logged.
  void save_with(const Run& run) const;
};

/// The file for a key, which is any text, in the user's cache folder.
fs::path pace_file(const std::string& key);

/// Nothing if it is missing or damaged: the next run writes it anew.
std::optional<PaceRecord> read_pace(const fs::path& file);

}  // namespace gesso
