#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "files/atomic_write.h"

/// Writing files that belong to the user, who may be changing them too.
namespace gesso {

/// A file's bytes before and after. Nothing stands for no file.
struct FileChange {
  fs::path file;
  std::optional<std::string> before, after;
};

/// Nothing if there is no such file.
std::optional<std::string> contents_of(const fs::path& file);

/// Once links are followed. An `Error` with the way out if that, or its folder, should not or cannot be written.
fs::path writable_target(const fs::path& file);

/// New contents that lie beside their files, synced, so that a full disk shows before any file has changed.
class StagedChanges {
 public:
  /// `changes` must outlive it. A stop signal ends it.
  explicit StagedChanges(const std::vector<FileChange>& changes);

  /// Each file changes at once, and keeps its permissions. It is an `Error` if one is not as it was `before`.
  void publish() const;

 private:
  const std::vector<FileChange>& changes_;
  std::vector<fs::path> targets_;
  std::deque<Draft> drafts_;
};

/// Deletes what a crash has left of staged changes to these files.
void remove_drafts(const std::vector<FileChange>& changes);

}  // namespace gesso
