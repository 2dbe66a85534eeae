#pragma once

#include <gesso/api.h>

#include <cstdint>

namespace gesso {

/// While it lives, no recipe is followed in place of keeping a result, and `empty_with_spare_columns` leaves so many.
/// It holds for the whole process, because backward may run on autograd's threads.
class GESSO_API AmpleMemory {
 public:
  explicit AmpleMemory(int64_t spare_columns);
  ~AmpleMemory();
  AmpleMemory(const AmpleMemory&) = delete;
  AmpleMemory& operator=(const AmpleMemory&) = delete;

  /// Null if there is none.
  static const AmpleMemory* current();

  int64_t spare_columns() const { return spare_columns_; }

 private:
  int64_t spare_columns_;
  const AmpleMemory* outer_;
};

}  // namespace gesso
