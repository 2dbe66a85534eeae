#include "memory/pool.h"

#include <c10/core/CPUAllocator.h>
#include <gesso/error.h>
#include <sys/mman.h>

#include <list>
#include <mutex>

#include "util/text.h"

namespace gesso::pool {
namespace {

constexpr size_t alignment = 64;
/// From this size on, a buffer is a mapping of its own. Below it, malloc reuses memory well enough.
constexpr size_t large = size_t{64} << 10;

/// A buffer starts with its size, one alignment before the data, so that it can be freed from the data's address alone.
size_t& size_at(void* buffer) { return *static_cast<size_t*>(buffer); }

class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static auto* const never_destroyed = new Pool();  // static tensors may be freed last
    return *never_destroyed;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes == 0 ? nullptr
                            : static_cast<char*>(take((bytes + 2 * alignment - 1) / alignment * alignment)) + alignment;
    return {data, data, raw_deleter(), c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      if (data != nullptr) instance().give_back(static_cast<char*>(data) - alignment);
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  size_t peak() {
    const std::scoped_lock lock(mutex_);
    return peak_;
  }

  void restart_peak() {
    const std::scoped_lock lock(mutex_);
    peak_ = live_;
  }

  void release_unused() {
    const std::scoped_lock lock(mutex_);
    ceiling_ = live_;
    trim();
  }

 private:
  void* take(size_t size) {
    const std::scoped_lock lock(mutex_);
    live_ += size;
    void* buffer = size < large ? std::aligned_alloc(alignment, size) : take_large(size);
    if (buffer == nullptr) {
      live_ -= size;
      fail("Out of memory: the system refused ", format_bytes(static_cast<int64_t>(size)),
           " more. Lower the batch size or the resolution.");
    }
    peak_ = std::max(peak_, live_);
    size_at(buffer) = size;
    return buffer;
  }

  void* take_large(size_t size) {
    ceiling_ = std::max(ceiling_, live_);
    if (const auto kept = std::ranges::find(kept_, size, size_at); kept != kept_.end()) {
      void* buffer = *kept;
      kept_.erase(kept);
      kept_bytes_ -= size;
      return buffer;
    }
    trim();
    void* buffer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) return nullptr;
    madvise(buffer, size, MADV_HUGEPAGE);
    return buffer;
  }

  void give_back(void* buffer) {
    const std::scoped_lock lock(mutex_);
    const size_t size = size_at(buffer);
    live_ -= size;
    if (size < large) return std::free(buffer);
    kept_.push_front(buffer);
    kept_bytes_ += size;
  }

  /// Drops the buffers that have waited longest.
  void trim() {
    for (; !kept_.empty() && live_ + kept_bytes_ > ceiling_; kept_.pop_back()) {
      kept_bytes_ -= size_at(kept_.back());
      munmap(kept_.back(), size_at(kept_.back()));
    }
  }

  std::mutex mutex_;
  std::list<void*> kept_;  ///< the last to be freed first
  size_t live_ = 0, peak_ = 0, kept_bytes_ = 0;
  size_t ceiling_ = 0;  ///< the most that was ever live
};

}  // namespace

void install() { c10::SetCPUAllocator(&Pool::instance(), 1); }
int64_t peak_bytes() { return static_cast<int64_t>(Pool::instance().peak()); }
void restart_peak() { Pool::instance().restart_peak(); }
void release_unused() { Pool::instance().release_unused(); }

}  // namespace gesso::pool
