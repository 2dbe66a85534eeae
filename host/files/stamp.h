#pragma once

#include <sys/stat.h>

#include <string>

namespace gesso {

/// Changes with any write to a file, also one that restores its size and its modification time.
inline std::string stamp_of(const struct stat& status) {
  std::string stamp = std::to_string(status.st_ino);
  for (const int64_t number :
       {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec})
    stamp += ' ' + std::to_string(number);
  return stamp;
}

}  // namespace gesso
