#include "memory/arena.h"

#include <sys/mman.h>

#include <algorithm>

namespace gesso {
namespace {

constexpr size_t page = 4096;
/// Pages that are never touched cost nothing.
constexpr size_t least_mapping = size_t{1} << 30;

size_t whole_pages(size_t size) { return (size + page - 1) / page * page; }

}  // namespace

void Arena::remove(char* start, size_t size) {
  by_address_.erase(start);
  by_size_.erase({size, start});
}

void* Arena::take(size_t size) {
  size = whole_pages(size);
  if (by_size_.empty() || by_size_.rbegin()->first < size) {
    const size_t length = std::max(size, least_mapping);
    void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    madvise(mapping, length, MADV_HUGEPAGE);
    give_back(mapping, length);
  }
  const auto [gap, start] = *by_size_.lower_bound({size, nullptr});
  remove(start, gap);
  if (gap > size) give_back(start + size, gap - size);
  return start;
}

void Arena::give_back(void* buffer, size_t size) {
  char* start = static_cast<char*>(buffer);
  size = whole_pages(size);
  if (const auto after = by_address_.find(start + size); after != by_address_.end()) {
    size += after->second;
    remove(after->first, after->second);
  }
  if (auto before = by_address_.lower_bound(start); before != by_address_.begin()) {
    if (const auto [address, length] = *--before; address + length == start) {
      remove(address, length);
      start = address;
      size += length;
    }
  }
  by_address_[start] = size;
  by_size_.emplace(size, start);
}

void Arena::release_unused() {
  for (const auto& [start, size] : by_address_) munmap(start, size);
  by_address_.clear();
  by_size_.clear();
}

}  // namespace gesso
