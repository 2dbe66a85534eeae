#include "files/atomic_write.h"

#include <fcntl.h>
#include <unistd.h>

#include <random>

#include "files/disk_space.h"

namespace gesso {
namespace {

constexpr std::string_view partial_prefix = ".gesso-partial-";

}  // namespace

Draft::Draft(const fs::path& target) : target_(fs::absolute(target)) {
  make_folder(target_.parent_path());
  std::random_device unique;  // process ids repeat across the machines that share a cache
  path_ = target_.parent_path() / concat(partial_prefix, std::hex, unique(), unique());
}

Draft::~Draft() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void Draft::publish() const {
  rename_path(path_, target_);
  Descriptor(target_.parent_path(), O_RDONLY).sync();
}

void make_folder(const fs::path& folder) {
  retry_while_full(folder, [&] {
    std::error_code error;
    fs::create_directories(folder, error);
    if (error) fail_on_file("create the folder", folder, error.value());
  });
}

void rename_path(const fs::path& from, const fs::path& to) {
  retry_while_full(to, [&] {
    if (rename(from.c_str(), to.c_str()) != 0) fail_on_file("write", to, errno);
  });
}

// After a failed sync the file's contents are unknown, so each try writes all of it.
void write_file(const fs::path& file, const std::function<void(const Descriptor&)>& fill) {
  retry_while_full(file, [&] {
    const Draft draft(file);
    {
      const Descriptor output(draft.path(), O_WRONLY | O_CREAT | O_EXCL);
      fill(output);
      output.sync();
    }
    draft.publish();
  });
}

void write_file(const fs::path& file, std::string_view bytes) {
  write_file(file, [&](const Descriptor& output) { output.write(bytes); });
}

void append_to_file(const fs::path& file, std::string_view bytes) {
  retry_while_full(file, [&] {
    const Descriptor output(file, O_WRONLY | O_CREAT | O_APPEND);
    const off_t length = lseek(output.number(), 0, SEEK_END);
    try {
      output.write(bytes);
    } catch (const DiskFull&) {
      if (ftruncate(output.number(), length) != 0) fail_on_file("write", file, errno);
      throw;
    }
  });
}

void write_folder(const fs::path& folder, const std::function<void(const fs::path&)>& fill) {
  const Draft draft(folder);
  make_folder(draft.path());
  fill(draft.path());
  draft.publish();
}

bool is_partial(const fs::path& path) { return path.filename().string().starts_with(partial_prefix); }

}  // namespace gesso
