#include "memory/pool.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>
#include <gesso/runtime/on_host.h>

#include <cstring>
#include <mutex>
#include <set>

#include "memory/arena.h"
#include "util/text.h"

namespace gesso::pool {
namespace {

constexpr size_t alignment = 64;
/// From this size on, a buffer comes from the arena. Below it, malloc reuses memory well enough.
constexpr size_t large = size_t{64} << 10;

thread_local bool installed_here = false;

/// Other threads, such as Gloo's, are the host's.
bool on_device() { return !OnHost::active() && (installed_here || at::in_parallel_region()); }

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
    if (!on_device()) return c10::GetDefaultCPUAllocator()->allocate(bytes);
    void* data = bytes == 0 ? nullptr
                            : static_cast<char*>(take((bytes + 2 * alignment - 1) / alignment * alignment)) + alignment;
    return {data, data, &release, c10::kCPU};
  }

  /// oneDNN's scratch space comes this way, and must be freed as it was allocated.
  c10::DeleterFnPtr raw_deleter() const override {
    return on_device() ? &release : c10::GetDefaultCPUAllocator()->raw_deleter();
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
    arena_.release_unused();
  }

 private:
  void* take(size_t size) {
    const std::scoped_lock lock(mutex_);
    live_ += size;
    void* buffer = live_ > limit_ ? nullptr : (size < large ? std::aligned_alloc(alignment, size) : arena_.take(size));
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

  void give_back(void* buffer) {
    const std::scoped_lock lock(mutex_);
    const size_t size = size_at(buffer);
    spoil(buffer);
    live_ -= size;
    size < large ? std::free(buffer) : arena_.give_back(buffer, size);
  }

  std::mutex mutex_;
  Arena arena_;
  size_t live_ = 0, peak_ = 0, limit_ = 0;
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
  if (!on_device() || !arithmetic.contains(call.name())) return nullptr;
  for (const c10::IValue& operand : call.inputs()) {
    if (!operand.isTensor() || !operand.toTensor().defined()) continue;
    const at::Tensor& x = operand.toTensor();
    if (!x.is_cpu() || x.numel() <= 1 || x.storage().data_ptr().get_deleter() == &Pool::release) continue;
    log::error(concat(call.name(), " was given a tensor of ", x.sizes(), " that is not on the device."));
    std::_Exit(1);  // LibTorch swallows what an observer throws
  }
  return nullptr;
}

}  // namespace

void install(int64_t limit) {
  installed_here = true;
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
