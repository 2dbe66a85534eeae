#include <ATen/DeviceAccelerator.h>
#include <gesso/error.h>
#include <gesso/runtime/gpu_faults.h>

#include <atomic>

namespace gesso {
namespace {

std::atomic<int> watched = -1;

bool says(const std::exception& error, std::initializer_list<const char*> phrases) {
  const std::string what = first_line(error);
  return std::ranges::any_of(phrases, [&](const char* phrase) { return what.find(phrase) != std::string::npos; });
}

}  // namespace

void watch_gpu(int index) { watched = index; }
bool watches_a_gpu() { return watched >= 0; }

void wait_for_gpu() {
  if (watches_a_gpu()) at::accelerator::synchronizeDevice(static_cast<at::DeviceIndex>(watched));
}

bool is_about_capture(const std::exception& error) { return says(error, {"is capturing", "during capture"}); }

bool is_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const Error*>(&error) != nullptr) return false;  // it may quote a user's text
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         says(error, {"out of memory", "_ALLOC_FAILED", "_DEVICE_ALLOCATION_FAILED"});
}

// Many faults end a context, and each library has its own words for them. Only such a fault is reported twice.
bool ends_the_device(const std::exception& error) {
  if (says(error, {"illegal memory access", "illegal instruction", "misaligned address", "launch failure",
                   "device-side assert", "launch timed out"}))
    return true;
  if (dynamic_cast<const Error*>(&error) != nullptr || dynamic_cast<const Repeat*>(&error) != nullptr ||
      is_out_of_memory(error) || is_about_capture(error))
    return false;
  try {
    wait_for_gpu();
    return false;
  } catch (const std::exception& second) {
    return !is_about_capture(second);
  }
}

}  // namespace gesso
