#pragma once

#include <cstddef>
#include <map>
#include <set>

namespace gesso {

/// Large buffers, cut from memory that stays mapped, since the system's page faults cost more than most kernels. Each
/// takes the smallest gap that holds it, and gaps merge, so buffers of one bucket's sizes serve the next bucket.
class Arena {
 public:
  /// Null if the system has no more.
  void* take(size_t size);
  void give_back(void* buffer, size_t size);

  /// Returns the gaps to the system.
  void release_unused();

 private:
  void remove(char* start, size_t size);

  std::map<char*, size_t> by_address_;
  std::set<std::pair<size_t, char*>> by_size_;
};

}  // namespace gesso
