#include <gesso/buffers.h>
#include <gesso/runtime/ample_memory.h>

#include <mutex>
#include <utility>

namespace gesso {
namespace {

struct Unclaimed {
  /// It does not keep the memory, but it keeps another storage from getting that address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  Shape sizes, strides;
  int64_t spare = 0;
};

const AmpleMemory* ample = nullptr;
std::mutex spares_mutex;
std::vector<Unclaimed> unclaimed;

}  // namespace

AmpleMemory::AmpleMemory(int64_t spare_columns) : spare_columns_(spare_columns), outer_(std::exchange(ample, this)) {}
AmpleMemory::~AmpleMemory() { ample = outer_; }
const AmpleMemory* AmpleMemory::current() { return ample; }

Tensor empty_with_spare_columns(const Tensor& x) {
  const int64_t spare = ample != nullptr ? ample->spare_columns() : 0;
  Shape shape = x.sizes().vec();
  shape.back() += spare;
  if (spare == 0) return x.new_empty(shape);
  Tensor result = x.new_empty(shape).narrow(-1, 0, x.size(-1)).detach();
  const std::scoped_lock lock(spares_mutex);
  std::erase_if(unclaimed, [](const Unclaimed& one) { return one.storage.expired(); });
  unclaimed.push_back({result.storage().getWeakStorageImpl(), result.sizes().vec(), result.strides().vec(), spare});
  return result;
}

Tensor claim_spare_columns(const Tensor& x, int64_t count) {
  const std::scoped_lock lock(spares_mutex);
  const auto found = std::ranges::find_if(unclaimed, [&](const Unclaimed& one) {
    return one.storage._unsafe_get_target() == x.storage().unsafeGetStorageImpl() && x.storage_offset() == 0 &&
           x.sizes() == one.sizes && x.strides() == one.strides && count <= one.spare;
  });
  if (found == unclaimed.end()) return {};
  const int64_t width = x.size(-1);
  const int64_t pitch = width + found->spare;
  unclaimed.erase(found);
  // With a version of its own, since writing there does not change `x`.
  return x.variable_data().as_strided({x.numel() / width, width + count}, {pitch, 1});
}

}  // namespace gesso
