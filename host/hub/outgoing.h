#pragma once

#include <atomic>
#include <string>

#include "files/descriptor.h"

namespace gesso {

/// A file on its way to the hub. It is read in parts and not mapped, so a disk that fails gives an `Error`, and not a
/// signal that would end the run.
class Outgoing {
 public:
  /// `sent` counts the bytes that leave.
  Outgoing(const fs::path& file, std::string name, std::atomic<int64_t>& sent);

  /// Its path in the repository.
  const std::string& name() const { return name_; }
  int64_t size() const { return size_; }

  /// Of the first `most` bytes.
  std::string base64(int64_t most) const;
  /// A stop signal ends it.
  std::string hash(bool by_git) const;
  void send(int64_t start, char* bytes, int64_t count) const;

 private:
  void read(int64_t start, char* bytes, int64_t count) const;

  Descriptor file_;
  std::string name_;
  int64_t size_;
  std::atomic<int64_t>& sent_;
};

}  // namespace gesso
