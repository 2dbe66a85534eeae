#pragma once

#include <set>

#include "data/inspection.h"
#include "data/manifest.h"

namespace gesso {

/// A dataset's folders of input images, inpainting masks and rejected images. Their files go with the image of the same
/// name, whatever the extensions.
class Partners {
 public:
  Partners(const Dataset& dataset, const std::vector<ListedFile>& images, const ScanSettings& settings,
           std::vector<ExcludedFile>& excluded);

  /// Returns what is missing or unfit, if anything is.
  std::string attach(Image& image, const ListedFile& file);

  /// Adds the files that no image has asked for.
  void report(std::vector<ExcludedFile>& excluded) const;

 private:
  struct File {
    fs::path path;
    Inspection found;
    bool used = false;
  };

  struct Folder {
    enum Holds : uint8_t { inputs, masks, rejected } holds;
    fs::path path;
    bool is_own = false;  ///< whether it is the dataset's itself
    std::multimap<std::string, File> by_stem;
  };

  void add_folder(Folder::Holds holds, const char* key, const fs::path& path, std::vector<ExcludedFile>& excluded);
  /// Those with the stem, or else for references with the stem and a number, unless that is another image's name. An
  /// `Error` if two have the same.
  std::vector<const File*> take(Folder& folder, const std::string& stem) const;
  void attach_from(Folder& folder, Image& image, const std::string& stem) const;

  const Dataset& dataset_;
  const ScanSettings& settings_;
  std::vector<Folder> folders_;
  std::map<std::string, std::set<std::string>> stems_by_name_;  ///< each image's, under itself and its last part
};

}  // namespace gesso
