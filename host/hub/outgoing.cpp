#include "hub/outgoing.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <unistd.h>

#include <algorithm>

#include "files/disk_space.h"
#include "hub/base64.h"
#include "hub/hash.h"
#include "util/signals.h"

namespace gesso {

Outgoing::Outgoing(const fs::path& file, std::string name, std::atomic<int64_t>& sent)
    : file_(file, O_RDONLY), name_(std::move(name)), size_(lseek(file_.number(), 0, SEEK_END)), sent_(sent) {}

void Outgoing::read(int64_t start, char* bytes, int64_t count) const {
  for (int64_t done = 0; done < count;) {
    const ssize_t got = pread(file_.number(), bytes + done, count - done, start + done);
    if (got < 0 && errno != EINTR) fail_on_file("read", file_.path(), errno);
    if (got == 0) fail(file_.path().string(), " became shorter while it was read.");
    if (got > 0) done += got;
  }
}

void Outgoing::send(int64_t start, char* bytes, int64_t count) const {
  read(start, bytes, count);
  sent_ += count;
}

std::string Outgoing::base64(int64_t most) const {
  std::string bytes(std::min(most, size_), '\0');
  read(0, bytes.data(), std::ssize(bytes));
  return to_base64(bytes);
}

std::string Outgoing::hash(bool by_git) const {
  HubHash hash(by_git, size_);
  std::string part;
  for (int64_t start = 0; start < size_; start += std::ssize(part)) {
    stop_if_requested();
    part.resize(std::min<int64_t>(size_ - start, 1 << 20));
    read(start, part.data(), std::ssize(part));
    hash.add(part);
  }
  return hash.hex();
}

}  // namespace gesso
