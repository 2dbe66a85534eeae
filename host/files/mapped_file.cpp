#include "files/mapped_file.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files/changes.h"
#include "files/descriptor.h"

namespace gesso {

MappedFile::MappedFile(const fs::path& file) {
  const Descriptor input(file, O_RDONLY | O_NONBLOCK);
  struct stat status = {};
  if (fstat(input.number(), &status) != 0 || !S_ISREG(status.st_mode))
    fail(file.string(), " is not a file. Check the path.");
  size_ = status.st_size;
  if (size_ == 0) return;
  void* data = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, input.number(), 0);
  if (data == MAP_FAILED) fail("Cannot map ", file.string(), ": ", std::generic_category().message(errno), ".");
  data_.reset(static_cast<char*>(data), [size = size_](char* start) {
    forget_mapping(start);
    munmap(start, size);
  });
  note_mapping(bytes(), file);
}

void MappedFile::for_each_part(const std::function<void(std::string_view)>& visit) const {
  constexpr size_t part_size = size_t{16} << 20;
  for (size_t offset = 0; offset < size_; offset += part_size) {
    visit(bytes().substr(offset, part_size));
    release(bytes().substr(offset, part_size));
  }
}

void MappedFile::release(std::string_view part) {
  const size_t into_page = reinterpret_cast<uintptr_t>(part.data()) % getpagesize();
  if (!part.empty()) madvise(const_cast<char*>(part.data()) - into_page, part.size() + into_page, MADV_DONTNEED);
}

}  // namespace gesso
