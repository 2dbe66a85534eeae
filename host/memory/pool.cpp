#include "memory/pool.h"

#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>
#include <gesso/runtime/on_host.h>
#include <sys/mman.h>

#include <cstring>
#include <list>
#include <mutex>
#include <set>

#include "util/text.h"

namespace gesso::pool {
namespace {

constexpr size_t alignment = 64;
/// From this size on, a buffer is a mapping of its own. Below it, malloc reuses memory well enough.
constexpr size_t large = size_t{64} << 10;

/// A buffer starts with its size, one alignment before the data, so that it can be freed from the data's address alone.
size_t& size_at(void* buffer) { return *static_cast<size_t*>(buffer); }

void spoil(void* buffer) {
  if (is_strict()) std::memset(static_cast<char*>(buffer) + alignment, 0xff, size_at(buffer) - alignment);
}

class Pool final : public c10::Allocator {
 public:
  static Pool& instance() {
    static auto* const never_destroyed = new Pool();  // static tensors may be freed last
    return *never_destroyed;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (OnHost::active()) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* data = bytes == 0 ? nullptr
                            : static_cast<char*>(take((bytes + 2 * alignment - 1) / alignment * alignment)) + alignment;
    return {data, data, &release, c10::kCPU};
  }

  /// oneDNN's scratch space comes this way, and must be freed as it was allocated.
  c10::DeleterFnPtr raw_deleter() const override {
    return OnHost::active() ? c10::GetDefaultCPUAllocator()->raw_deleter() : &release;
  }

  static void release(void* data) {
    if (data != nullptr) instance().give_back(static_cast<char*>(data) - alignment);
  }

  void set_limit(size_t limit) { limit_ = limit; }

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
    void* buffer = live_ > limit_ ? nullptr : (size < large ? std::aligned_alloc(alignment, size) : take_large(size));
    if (buffer == nullptr) {
      live_ -= size;
      C10_THROW_ERROR(OutOfMemoryError,
                      concat("Out of memory: ", format_bytes(static_cast<int64_t>(live_)), " are in use, and ",
                             format_bytes(static_cast<int64_t>(size)), " more were refused."));
    }
    peak_ = std::max(peak_, live_);
    size_at(buffer) = size;
    spoil(buffer);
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
    spoil(buffer);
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
  size_t limit_ = 0;
  size_t ceiling_ = 0;  ///< the most that was ever live
};

std::unique_ptr<at::ObserverContext> check_operands(const at::RecordFunction& call) {
  static const std::set<std::string_view> arithmetic{"aten::mm",
                                                     "aten::addmm",
                                                     "aten::addmm_",
                                                     "aten::bmm",
                                                     "aten::convolution",
                                                     "aten::embedding",
                                                     "aten::native_layer_norm",
                                                     "aten::native_group_norm",
                                                     "aten::add",
                                                     "aten::add_",
                                                     "aten::mul",
                                                     "aten::mul_",
                                                     "aten::lerp_",
                                                     "mkldnn::_linear_pointwise"};
  if (OnHost::active() || !arithmetic.contains(call.name())) return nullptr;
  for (const c10::IValue& operand : call.inputs()) {
    if (!operand.isTensor() || !operand.toTensor().defined()) continue;
    const at::Tensor& x = operand.toTensor();
    if (!x.is_cpu() || x.numel() <= 1 || x.storage().data_ptr().get_deleter() == &Pool::release) continue;
    log::error(concat(call.name(), " was given a tensor of ", x.sizes(), " that is not on the device."));
    std::abort();  // LibTorch swallows what an observer throws
  }
  return nullptr;
}

}  // namespace

void install(int64_t limit) {
  Pool::instance().set_limit(limit);
  if (c10::GetCPUAllocator() == &Pool::instance()) return;
  c10::SetCPUAllocator(&Pool::instance(), 1);
  if (is_strict()) at::addGlobalCallback(at::RecordFunctionCallback(check_operands).needsInputs(true));
}

bool is_strict() {
  static const bool strict = std::getenv("GESSO_STRICT_POOL") != nullptr;
  return strict;
}

int64_t peak_bytes() { return static_cast<int64_t>(Pool::instance().peak()); }
void restart_peak() { Pool::instance().restart_peak(); }
void release_unused() { Pool::instance().release_unused(); }

}  // namespace gesso::pool
