#pragma once

#include <memory>
#include <string_view>

#include "files/paths.h"

namespace gesso {

/// A file's bytes, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& file);

  std::string_view bytes() const { return {data_.get(), size_}; }

  /// Takes a part of `bytes()` out of the process's resident memory. It can still be read.
  static void release(std::string_view part);

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

}  // namespace gesso
