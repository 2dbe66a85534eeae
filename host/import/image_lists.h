#pragma once

#include "import/import.h"

/// JSONL files that name each image, and its input images.
namespace gesso::import {

/// `visit` gets each line's value, which need not be an object, and "FILE:LINE: " for messages.
void for_each_row(const fs::path& list, const std::function<void(const Json&, const std::string&)>& visit);

/// Gesso matches folders by name, so a list's pairs carry over only if they are laid out that way.
class PairedFolders {
 public:
  void add(const fs::path& image, const std::vector<fs::path>& inputs);

  bool has_inputs() const { return has_inputs_; }
  /// Whether the images are all in one folder, and have their inputs under the same names in the same other folders.
  bool match() const { return has_inputs_ && match_; }
  const fs::path& images() const { return folders_.at(0); }
  std::vector<std::string> inputs() const { return {folders_.begin() + 1, folders_.end()}; }

 private:
  std::vector<fs::path> folders_;
  bool has_inputs_ = false, match_ = true;
};

/// The remark on those that are not.
inline constexpr const char* matched_by_name =
    "Gesso matches folders by name; give each image's partners its name, in folders of their own";

}  // namespace gesso::import
