#pragma once

#include <list>
#include <map>

#include "config/dataset.h"
#include "data/caption_writes.h"

namespace gesso {

/// In each dataset. Scans pass over hidden folders.
constexpr const char* history_folder = ".gesso-undo";

/// Is shown each caption file before it is written, and may throw.
using FileCheck = std::function<void(const fs::path&)>;

struct PastChange {
  int64_t id = 0;    ///< the microseconds since 1970, or more
  std::string what;  ///< as in "the edit of a.png's caption"
};

/// The one that would be undone.
std::optional<PastChange> last_caption_change(const std::vector<Dataset>& datasets);

/// Makes changes to captions, and takes them back. A change has a record in each dataset that it touches: ID.pending
/// while files are written, then ID.done, and at last ID.undone, which keeps the captions that undoing removed.
class CaptionHistory {
 public:
  /// Waits until no other has one of these datasets, which must outlive it. Read the captions after that.
  explicit CaptionHistory(const std::vector<Dataset>& datasets, FileCheck check = {});

  /// Takes back a change that a crash has left half made. Call it before the captions are read for a new one.
  void recover() const;

  /// By the datasets' folders. All of them are made, or none, unless the program or the disk fails while they are
  /// renamed.
  void apply(const std::string& what, const std::map<fs::path, std::vector<FileChange>>& changes) const;

  /// Writes a new file in that dataset. It joins the change `id` if that is still the last. Returns its change's id.
  int64_t add(const std::string& what, const fs::path& folder, const FileChange& change, int64_t id) const;

  /// Says what it has done. An `Error`, before anything is written, if a file has been changed since by other means.
  std::string undo() const;

 private:
  /// Returns how many files it has restored, and how many are gone.
  std::pair<int64_t, int64_t> take_back(int64_t id) const;
  /// The record's changes, with whole paths.
  std::vector<FileChange> read(const fs::path& record) const;

  const std::vector<Dataset>& datasets_;
  FileCheck check_;
  std::list<Descriptor> locks_;
};

}  // namespace gesso
