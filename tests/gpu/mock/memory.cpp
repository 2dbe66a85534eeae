// The card's memory is the host's, with a capacity. Addresses that are given back lose their access for good.

#include <driver_types.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "mock.h"

namespace mock {
namespace {

constexpr int64_t granule = 2 * mebibyte;
constexpr int64_t context_bytes = 400 * mebibyte;

using Ranges = std::map<const char*, int64_t>;

struct Memory {
  Ranges device, pinned;
  int64_t allocator_bytes = 0, other_bytes = context_bytes, pinned_bytes = 0;

  int64_t free_bytes() const { return settings().card.bytes - allocator_bytes - other_bytes; }
};

Memory& memory() {
  static auto* const only = new Memory();
  return *only;
}

bool contains(const Ranges& ranges, const void* address) {
  const auto held = lock();
  const auto after = ranges.upper_bound(static_cast<const char*>(address));
  return after != ranges.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

int64_t whole_granules(int64_t bytes) { return (bytes + granule - 1) / granule * granule; }

char* map(char* address, int64_t bytes, int access) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address != nullptr ? MAP_FIXED : 0);
  return static_cast<char*>(mmap(address, bytes, access, flags, -1, 0));
}

/// New memory reads as NaN, so that a use before the first write shows.
char* map_for_use(char* address, int64_t bytes) {
  char* start = map(address, bytes, PROT_READ | PROT_WRITE);
  if (!settings().hollow) std::memset(start, 0xff, bytes);
  return start;
}

/// Negative to give back.
bool take(int64_t bytes) {
  const auto held = lock();
  if (bytes > memory().free_bytes()) return false;
  count("held_bytes", bytes);
  count_at_least("peak_bytes", memory().allocator_bytes += bytes);
  if (bytes > 0) count("allocations");
  return true;
}

int pin(char* start, int64_t bytes) {
  const auto held = lock();
  if (memory().pinned_bytes + bytes > settings().most_pinned_bytes) return cudaErrorMemoryAllocation;
  if (is_skipped(bytes)) madvise(start, bytes, MADV_DONTNEED);  // nothing will fill it, so it must read as zeros
  memory().pinned[start] = bytes;
  count_at_least("peak_pinned_bytes", memory().pinned_bytes += bytes);
  return cudaSuccess;
}

/// As the driver does, it waits for the device first. Returns the range's length.
int64_t remove(Ranges& ranges, char* start) {
  synchronize_all();
  const auto held = lock();
  const int64_t bytes = ranges.extract(start).mapped();
  if (&ranges == &memory().pinned) memory().pinned_bytes -= bytes;
  return bytes;
}

int copy(char* to, const char* from, int64_t bytes, Stream stream) {
  const bool down = !contains(memory().device, to);
  const bool up = !contains(memory().device, from);
  const bool pageable = (down && !is_pinned(to)) || (up && !is_pinned(from));
  if (pageable && is_capturing(stream)) return forbid_in_capture("a copy of pageable memory");
  if (down && Operation::current() != nullptr) complain("host code reads values that are not computed yet");

  Work work = [=] { std::memmove(to, from, bytes); };
  if (is_skipped(bytes)) {
    work = [=] { down&& pageable ? void(std::memset(to, 0, bytes)) : void(); };
  } else if (up && pageable) {  // the driver has made its own copy when the call returns
    work = [to, own = std::vector(from, from + bytes)] { std::memcpy(to, own.data(), own.size()); };
  }
  if (up || down) count(is_default(stream) ? "bus bytes on the default stream" : "bus bytes on side streams", bytes);
  const double rate = up || down ? settings().card.bus_bytes / (pageable ? 2 : 1) : 5e11;
  const int error = transfer(stream, std::move(work), static_cast<double>(bytes) / rate);
  return error == cudaSuccess && down && pageable ? synchronize(stream) : error;
}

}  // namespace

bool is_skipped(int64_t bytes) { return settings().hollow && bytes > mebibyte; }
bool is_pinned(const void* address) { return contains(memory().pinned, address); }

bool take_outside_allocator(int64_t bytes) {
  const auto held = lock();
  if (bytes > memory().free_bytes()) return false;
  memory().other_bytes += bytes;
  return true;
}

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

int cudaMemGetInfo(int64_t* free, int64_t* total) {
  const auto held = lock();
  *free = memory().free_bytes();
  *total = settings().card.bytes;
  return fail(context_error());
}
int cuMemGetInfo_v2(int64_t* free, int64_t* total) { return cudaMemGetInfo(free, total); }

int cudaMalloc(char** start, int64_t bytes) {
  const auto held = lock();
  bytes = whole_granules(bytes);
  if (!take(bytes)) return fail(cudaErrorMemoryAllocation);
  // The allocator takes the lower of two equal gaps, so it is repeatable only if addresses rise.
  static char* next = map(nullptr, int64_t{1} << 42, PROT_NONE);
  memory().device[*start = map_for_use(std::exchange(next, next + bytes + granule), bytes)] = bytes;
  return cudaSuccess;
}
int cudaFree(char* start) {
  if (start == nullptr) return cudaSuccess;
  const int64_t bytes = remove(memory().device, start);
  map(start, bytes, PROT_NONE);
  take(-bytes);
  return cudaSuccess;
}

// Expandable segments. A handle to physical memory is its size.
int cuMemGetAllocationGranularity(int64_t* bytes) {
  *bytes = granule;
  return cudaSuccess;
}
int cuMemAddressReserve(char** start, int64_t bytes) {
  const auto held = lock();
  char* mapping = map(nullptr, bytes + granule, PROT_NONE);
  *start = mapping + granule - reinterpret_cast<intptr_t>(mapping) % granule;
  memory().device[*start] = bytes;
  return cudaSuccess;
}
int cuMemAddressFree(char* start) {
  const auto held = lock();
  memory().device.erase(start);
  return cudaSuccess;
}
int cuMemCreate(int64_t* handle, int64_t bytes) {
  if (fault("no-expandable-segments")) return cudaErrorUnknown;
  count("expansions");
  *handle = bytes;
  return take(bytes) ? cudaSuccess : cudaErrorMemoryAllocation;
}
int cuMemRelease(int64_t handle) { return take(-handle) ? cudaSuccess : cudaErrorInvalidValue; }
int cuMemMap(char* start, int64_t bytes) { return map_for_use(start, bytes) == start ? 0 : cudaErrorInvalidValue; }
int cuMemUnmap(char* start, int64_t bytes) { return map(start, bytes, PROT_NONE) == start ? 0 : cudaErrorInvalidValue; }
int cuMemSetAccess() { return cudaSuccess; }

int cudaHostAlloc(char** start, int64_t bytes) {
  char* mapping = map(nullptr, bytes, PROT_READ | PROT_WRITE);
  const int error = pin(mapping, bytes);
  if (error != cudaSuccess) count_at_least("largest_refused_buffer", bytes);
  error == cudaSuccess ? void(*start = mapping) : void(munmap(mapping, bytes));
  return fail(error);
}
int cudaFreeHost(char* start) { return munmap(start, remove(memory().pinned, start)); }
int cuMemHostRegister_v2(char* start, int64_t bytes) { return pin(start, bytes); }
int cuMemHostUnregister(char* start) { return remove(memory().pinned, start) > 0 ? 0 : cudaErrorInvalidValue; }

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (is_pinned(address)) attributes->type = cudaMemoryTypeHost;
  if (contains(memory().device, address)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

int cudaMemcpyAsync(char* to, const char* from, int64_t bytes, int /*direction*/, Stream stream) {
  return copy(to, from, bytes, stream);
}
int cudaMemsetAsync(char* start, int value, int64_t bytes, Stream stream) {
  return transfer(stream, [=] { std::memset(start, value, is_skipped(bytes) ? 0 : bytes); });
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace mock
