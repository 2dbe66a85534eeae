#pragma once

#include <map>
#include <unordered_set>

#include "data/caption_sources.h"

namespace gesso {

/// A dataset's images with their captions, paired as for a run. It needs no model, and is quick, since an image is
/// decoded only if its name does not tell what it is.
class CaptionSet {
 public:
  /// `dataset` is among `all`. A table that cannot be read is an `Error`, since it may have any image's caption.
  CaptionSet(const Dataset& dataset, const std::vector<Dataset>& all);

  const Dataset& dataset() const { return dataset_; }
  /// By the images' paths.
  const std::map<std::string, FoundCaption>& captions() const { return captions_; }

  /// The file for an image that has no caption. An `Error` if it would give another image a second one.
  fs::path new_file(const fs::path& image) const;

  /// Whether a file that may caption this image has appeared since they were read, or a table has changed.
  bool is_outdated(const fs::path& image) const;
  /// That file's appearance does not count.
  void expect(const fs::path& file) { known_.insert(file); }

  /// Of files that look like the captions that are missing.
  void warn_of_unread() const;

 private:
  /// Returns the images, and adds the files that hold captions to `sources`.
  std::vector<ListedFile> sort_files(const std::vector<Dataset>& all, std::vector<ListedFile>& sources,
                                     std::unordered_set<std::string>& twins);

  Dataset dataset_;
  std::map<std::string, FoundCaption> captions_;
  std::map<std::string, std::string> captioned_stems_;  ///< each with one of its images
  std::string extension_;                               ///< of new files
  std::unordered_set<std::string> known_;
  std::map<fs::path, std::string> tables_;  ///< with their stamps
  std::vector<ListedFile> bare_, unread_;
};

inline bool is_missing(const FoundCaption& caption) { return !caption.text && caption.fault.empty(); }

}  // namespace gesso
