#pragma once

#include <functional>

#include "files/descriptor.h"

/// Everything is written under a temporary name, synced, and then renamed, so it appears whole or not at all. On a full
/// disk, all of these retry as `retry_while_full` does.
namespace gesso {

void make_folder(const fs::path& folder);

/// `fill` may be called again.
void write_file(const fs::path& file, const std::function<void(const Descriptor&)>& fill);
void write_file(const fs::path& file, std::string_view bytes);

/// Adds to a file's end. Only a crash can leave a part of the bytes there.
void append_to_file(const fs::path& file, std::string_view bytes);

void rename_path(const fs::path& from, const fs::path& to);

/// A temporary name beside `target`. What has that name is deleted with this, unless it was published.
class Draft {
 public:
  explicit Draft(const fs::path& target);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  const fs::path& path() const { return path_; }
  /// Its files must have been synced.
  void publish() const;

 private:
  fs::path target_, path_;
};

/// `fill` gets the temporary folder, and must sync the files that it puts there.
void write_folder(const fs::path& folder, const std::function<void(const fs::path&)>& fill);

/// Whether this is one of those temporary names.
bool is_partial(const fs::path& path);

}  // namespace gesso
