#pragma once

#include <functional>
#include <map>
#include <optional>

#include "checkpoint/ledger.h"
#include "files/descriptor.h"
#include "util/json.h"

namespace gesso {

/// "000250"
std::string padded(int64_t step);

/// "checkpoints/step-000250", and back from such a folder to its step.
fs::path checkpoint_name(int64_t step);
std::optional<int64_t> checkpoint_step(const fs::path& folder);

/// The folder of one run, locked while this lives. Its ledger.jsonl records each file that Gesso made there, by a
/// relative path. Only those are ever deleted, and whatever else is in the way moves to superseded/.
class RunFolder {
 public:
  explicit RunFolder(fs::path folder);

  static bool exists(const fs::path& folder);

  const fs::path& path() const { return folder_; }

  /// Says what has happened, if the folder has been renamed or deleted. `path` is then its new name, or a new folder.
  std::optional<std::string> find_again();
  /// The same as an `Error`. Adding a file or a line of metrics checks it too.
  void require_in_place();

  /// Adds a file or folder, such as "exports/cat-000250.safetensors". `write` must make it appear in one step.
  fs::path add(int64_t step, const fs::path& name, const std::function<void(const fs::path&)>& write);

  /// What becomes of other contents that a file had. They are kept in superseded/.
  enum class Former : bool { kept, dropped };
  /// Writes a file that describes the run, and again at a save if it has gone.
  void describe(const std::string& name, const std::string& contents, Former former);

  /// Moves all that came after `step` to superseded/, so that each step appears once.
  void rewind(int64_t step);

  /// Deletes what Gesso made in a subfolder, but for the newest `keep` steps that are still there.
  void prune(const std::string& subfolder, int64_t keep);

  /// Appends to metrics.jsonl at once. A failed write gets a warning, unless the disk stays full.
  void add_metrics(const Json& line);

 private:
  void open();
  void read_ledger();
  void write_ledger() const;
  fs::path superseded();
  void supersede(const fs::path& name);
  void rewind_metrics(int64_t step);

  fs::path folder_;
  std::optional<Descriptor> lock_;
  std::map<std::string, std::string> descriptions_;
  bool metrics_failed_ = false;
  std::string displaced_;  ///< what has happened to the folder
  std::vector<LedgerItem> items_;
  fs::path superseded_;  ///< made when first needed
};

/// `folder` if it is unused, or else the first unused one of folder-2, folder-3 and so on.
fs::path unused_folder(const fs::path& folder);

}  // namespace gesso
