#include "files/descriptor.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "files/disk_space.h"

namespace gesso {

Descriptor::Descriptor(fs::path path, int flags)
    : path_(std::move(path)), number_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (number_ < 0) fail_on_file((flags & O_CREAT) != 0 ? "write" : "read", path_, errno);
}

Descriptor::~Descriptor() { close(number_); }

void Descriptor::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(number_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_on_file("write", path_, errno);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void Descriptor::sync() const {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (fsync(number_) != 0 && errno != EINVAL) fail_on_file("write", path_, errno);
}

}  // namespace gesso
