#pragma once

#include <fcntl.h>
#include <gesso/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include "files/descriptor.h"
#include "files/mapped_file.h"

namespace gesso {

/// A file that only this process and its children see.
class Scratch {
 public:
  Scratch() : number_(memfd_create("scratch", MFD_CLOEXEC)) {}
  ~Scratch() { close(number_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  fs::path path() const { return concat("/proc/", getpid(), "/fd/", number_); }
  Descriptor open() const { return {path(), O_WRONLY}; }
  std::string contents() const { return std::string(MappedFile(path()).bytes()); }

 private:
  int number_;
};

}  // namespace gesso
