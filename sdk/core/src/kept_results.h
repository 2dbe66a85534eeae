#pragma once

#include <gesso/autograd.h>

#include <deque>

namespace gesso {

/// What the kernels of a checkpointed block find `worth_keeping` in its first run, for its second.
class KeptResults {
 public:
  /// Results of more bytes are computed again.
  explicit KeptResults(int64_t most_bytes) : most_bytes_(most_bytes) {}

  /// While it lives, this thread's kernels use `results`, which may be null.
  class InUse {
   public:
    explicit InUse(KeptResults* results);
    ~InUse();
    InUse(const InUse&) = delete;
    InUse& operator=(const InUse&) = delete;

   private:
    KeptResults* outer_;
  };

  void start_second_run() { second_run_ = true; }
  Tensors results_of(const std::function<Tensors()>& compute);

 private:
  struct Entry {
    std::pair<const void*, Shape> call;  ///< the kernel and the op's signature
    Tensors results;                     ///< none if they were too large
    int64_t versions = 0;
  };

  int64_t most_bytes_;
  bool second_run_ = false;
  std::deque<Entry> entries_;
};

}  // namespace gesso
