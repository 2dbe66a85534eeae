#include "data/caption_writes.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "files/disk_space.h"
#include "files/mapped_file.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

/// The permissions count for root too, since they are how people protect their files.
void require_writable(const fs::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) return;
  if (access(path.c_str(), W_OK) != 0 || (status.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) == 0)
    fail(path.string(), " is read-only. Make it writable, or work on a copy of the dataset.");
}

void require_unchanged(const FileChange& change) {
  if (contents_of(change.file) != change.before)
    fail(change.file.string(), " has just been changed by something else, and is left as it is. Try again.");
}

/// Only root may give a file away, and some file systems have no permissions, so a failure is no fault.
void copy_rights(const fs::path& from, const Descriptor& to) {
  struct stat status = {};
  if (stat(from.c_str(), &status) != 0) return;
  if (fchown(to.number(), status.st_uid, status.st_gid) != 0) std::ignore = fchown(to.number(), -1, status.st_gid);
  fchmod(to.number(), status.st_mode & ACCESSPERMS);
}

void rename_unless_there(const fs::path& from, const fs::path& to) {
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return;
  if (errno != EINVAL && errno != ENOSYS) fail_on_file("write", to, errno);
  rename_path(from, to);  // network file systems lack that flag
}

}  // namespace

std::optional<std::string> contents_of(const fs::path& file) {
  if (!fs::exists(fs::symlink_status(file))) return std::nullopt;
  return std::string(MappedFile(file).bytes());
}

fs::path writable_target(const fs::path& file) {
  fs::path target = fs::weakly_canonical(file);
  // The hub's cache is like that, and one of its files may stand for the captions of many datasets.
  if (ascii_lowercase(target.extension()) != ascii_lowercase(file.extension())) {
    fail(file.string(), " is a link to ", target.string(),
         ", which is not named as a caption. Work on a copy of the dataset without links, as `cp -rL` makes.");
  }
  require_writable(target.parent_path());
  require_writable(target);
  return target;
}

StagedChanges::StagedChanges(const std::vector<FileChange>& changes) : changes_(changes) {
  for (const FileChange& change : changes) {
    stop_if_requested();
    const fs::path& target = targets_.emplace_back(writable_target(change.file));
    const Draft& draft = drafts_.emplace_back(target);
    if (!change.after) continue;
    const Descriptor output(draft.path(), O_WRONLY | O_CREAT | O_EXCL);
    copy_rights(target, output);
    output.write(*change.after);
    output.sync();
  }
  for (const FileChange& change : changes) require_unchanged(change);
}

void StagedChanges::publish() const {
  std::set<fs::path> folders;
  for (size_t i = 0; i < changes_.size(); ++i) {
    const FileChange& change = changes_[i];
    require_unchanged(change);
    if (change.after) {
      (change.before ? rename_path : rename_unless_there)(drafts_[i].path(), targets_[i]);
    } else {
      fs::remove(change.file);
    }
    folders.insert(targets_[i].parent_path());
  }
  for (const fs::path& folder : folders) Descriptor(folder, O_RDONLY).sync();
}

void remove_drafts(const std::vector<FileChange>& changes) {
  std::set<fs::path> folders;
  for (const FileChange& change : changes) folders.insert(fs::weakly_canonical(change.file).parent_path());
  std::error_code ignored;
  for (const fs::path& folder : folders) {
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder, ignored), {})) {
      if (is_partial(file)) fs::remove(file, ignored);
    }
  }
}

}  // namespace gesso
