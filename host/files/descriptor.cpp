#include "files/descriptor.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <unistd.h>

#include <cerrno>

namespace gesso {

Descriptor::Descriptor(fs::path path, int flags)
    : path_(std::move(path)), number_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (number_ < 0) fail_to((flags & O_CREAT) != 0 ? "write" : "read");
}

Descriptor::~Descriptor() { close(number_); }

void Descriptor::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(number_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to("write");
    if (written > 0) bytes.remove_prefix(written);
  }
}

void Descriptor::sync() const {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (fsync(number_) != 0 && errno != EINVAL) fail_to("write");
}

void Descriptor::fail_to(std::string_view action) const {
  const int code = errno;
  const bool full = code == ENOSPC || code == EDQUOT;
  fail("Cannot ", action, " ", path_.string(), ": ", std::generic_category().message(code), ". ",
       full ? "Free some space and run the command again." : "Check the path and its permissions.");
}

}  // namespace gesso
