#pragma once

#include "files/paths.h"
#include "util/json.h"

namespace gesso::web {

/// The folders that the page may use.
class Roots {
 public:
  /// The working folder if there are none.
  explicit Roots(const std::vector<std::string>& folders);

  const std::vector<fs::path>& all() const { return folders_; }
  /// Where relative paths start, and where new runs and uploads go.
  const fs::path& first() const { return folders_[0]; }

  /// Once links are followed.
  bool hold(const fs::path& path) const;
  /// The absolute path, or a `Refusal` if that is outside.
  fs::path confined(const std::string& path) const;
  /// The same `Refusal` if a link in a dataset leads out of the roots.
  void confine_files(const fs::path& dataset) const;

  /// For choosing a path: the subfolders, and the files that may be models or configs. The roots, for no folder.
  Json list(const std::string& folder) const;

  /// Keeps an image or a caption under uploads/, and returns the dataset's folder. It overwrites nothing.
  fs::path upload(const std::string& dataset, const std::string& name, std::string_view bytes) const;

 private:
  std::vector<fs::path> folders_;
};

/// STEM + ENDING if there is no such file, or else the first free one of STEM-2 + ENDING and so on.
fs::path unused_file(const fs::path& stem, const std::string& ending);

}  // namespace gesso::web
