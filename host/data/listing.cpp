#include "data/listing.h"

#include <gesso/error.h>

#include <algorithm>
#include <ctime>
#include <set>

#include "data/numbered_folders.h"
#include "files/atomic_write.h"
#include "files/stamp.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr int64_t deepest_folder = 64;
/// File times can be this coarse, so a second write within it may leave the same stamp.
constexpr int64_t seconds_to_settle = 2;

bool is_litter(const std::string& file_name) {
  static const std::set<std::string> known{"thumbs.db", "ehthumbs.db",  "desktop.ini", "__macosx",
                                           "@eadir",    "$recycle.bin", "lost+found",  "system volume information",
                                           "icon\r",    ".ds_store",    ".directory",  ".gitattributes",
                                           ".gitignore"};
  const std::string name = ascii_lowercase(file_name);
  return known.contains(name) || name.starts_with("._") || name.ends_with("zone.identifier") || is_partial(name);
}

size_t extension_start(const std::string& name) {
  const size_t last = name.find_last_of("./");
  return last != std::string::npos && name[last] == '.' ? last : name.size();
}

class Lister {
 public:
  Lister(const fs::path& root, const fs::path& skipped, std::vector<ExcludedFile>& excluded, bool numbered)
      : root_(root), skipped_(skipped), excluded_(excluded), numbered_(numbered) {}

  std::vector<ListedFile> list() && {
    enter("", 0);
    return std::move(files_);
  }

 private:
  void exclude(const std::string& name, const std::string& reason) { excluded_.push_back({root_ / name, reason}); }

  void enter(const std::string& prefix, int64_t depth) {
    const fs::path folder = root_ / prefix;
    if (depth > deepest_folder)
      fail(folder.string(), " is nested more than ", deepest_folder, " deep. Move its images up.");
    if (!skipped_.empty() && depth > 0 && is_within(folder, skipped_)) return;
    if (depth > 0 && is_within(root_, folder)) return exclude(prefix, "a link to a folder that holds the dataset");
    const bool counts_again = numbered_ && depth == 1 && kohya_repeats(prefix.substr(0, prefix.size() - 1));
    if (!entered_.insert(fs::canonical(folder)).second && !counts_again)
      return exclude(prefix, "a second way to a folder that is used");

    std::error_code error;
    std::vector<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error))
      names.push_back(entry.path().filename());
    if (error) fail("Cannot read the folder ", folder.string(), ": ", error.message(), ". Check its permissions.");
    std::ranges::sort(names);
    for (const std::string& name : names) {
      if (!is_litter(name)) add(prefix + name, name.starts_with('.'), depth);
      note_progress();
    }
  }

  // A link to nothing is listed, so that it is reported as the image or the caption that it should be.
  void add(const std::string& name, bool hidden, int64_t depth) {
    struct stat status = {};
    const bool found = stat(concat(root_.native(), "/", name).c_str(), &status) == 0;
    if (S_ISDIR(status.st_mode)) {
      if (!hidden) enter(name + "/", depth + 1);
    } else if (hidden || (found && !S_ISREG(status.st_mode))) {
      exclude(name, hidden ? "a hidden file" : "not a plain file");
    } else {
      const bool settled = found && std::abs(std::time(nullptr) - status.st_ctim.tv_sec) > seconds_to_settle;
      files_.push_back({.name = name, .stamp = settled ? stamp_of(status) : ""});
    }
  }

  const fs::path& root_;
  const fs::path& skipped_;
  std::vector<ExcludedFile>& excluded_;
  bool numbered_;
  std::set<std::string> entered_;
  std::vector<ListedFile> files_;
};

}  // namespace

std::string ListedFile::stem() const { return name.substr(0, extension_start(name)); }

std::string ListedFile::extension() const { return ascii_lowercase(name.substr(extension_start(name))); }

std::vector<ListedFile> list_files(const fs::path& folder, const fs::path& skipped,
                                   std::vector<ExcludedFile>& excluded) {
  return Lister(folder, skipped, excluded, /*numbered=*/false).list();
}

std::vector<ListedFile> list_with_numbered_folders(const fs::path& folder, const fs::path& skipped,
                                                   std::vector<ExcludedFile>& excluded) {
  return Lister(folder, skipped, excluded, /*numbered=*/true).list();
}

}  // namespace gesso
