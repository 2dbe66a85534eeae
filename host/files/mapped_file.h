#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "files/paths.h"

namespace gesso {

/// A file's bytes, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& file);

  std::string_view bytes() const { return {data_.get(), size_}; }

  /// Goes through the whole file, with only a little of it resident at a time.
  void for_each_part(const std::function<void(std::string_view)>& visit) const;

  /// Takes a part of `bytes()` out of the process's resident memory. It can still be read.
  static void release(std::string_view part);

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

}  // namespace gesso
