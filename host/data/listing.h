#pragma once

#include <string>
#include <vector>

#include "files/paths.h"

namespace gesso {

struct ExcludedFile {
  fs::path path;
  std::string reason;
};

struct ListedFile {
  std::string name;   ///< its path within the folder
  std::string stamp;  ///< empty if it may yet change without a new one

  /// `name` without its last extension, and that extension in lower case with its dot.
  std::string stem() const;
  std::string extension() const;
};

/// All files in a folder and below it, sorted, but for system litter. Links are followed, and each folder is entered
/// once. `skipped` is a folder to leave out. What is neither listed nor litter is added to `excluded`.
std::vector<ListedFile> list_files(const fs::path& folder, const fs::path& skipped,
                                   std::vector<ExcludedFile>& excluded);

}  // namespace gesso
