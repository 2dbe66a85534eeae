#pragma once

#include <string_view>

#include "files/paths.h"

namespace gesso {

/// An open file. Every failure is an `Error` that names the file and the system's reason.
class Descriptor {
 public:
  /// `flags` are those of open(2).
  Descriptor(fs::path path, int flags);
  ~Descriptor();
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  const fs::path& path() const { return path_; }
  int number() const { return number_; }
  void write(std::string_view bytes) const;
  void sync() const;

 private:
  fs::path path_;
  int number_;
};

}  // namespace gesso
