#include "memory/gpu_allocator.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/AllocatorConfig.h>
#include <gesso/error.h>
#include <gesso/fast_path.h>
#include <gesso/tensor.h>

#include "util/system.h"
#include "util/text.h"

#ifdef GESSO_CUDA_HEADERS
#include <c10/cuda/CUDACachingAllocator.h>
#endif

namespace gesso::gpu_allocator {
namespace {

constexpr const char* path = "expandable segments";
bool started = false, expanding_failed = false;

/// Each parse resets the keys that it lacks, so the user's are always given again. A later key wins.
std::vector<std::string> settings() {
  std::vector<std::string> all{under_wsl() ? "expandable_segments:False" : "expandable_segments:True"};
  for (const char* name : {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}) {
    std::string own = variable(name);
    std::erase(own, ' ');
    std::ranges::copy(split(own, ","), std::back_inserter(all));
  }
  if (expanding_failed) all.emplace_back("expandable_segments:False");
  return all;
}

void configure(double share) {
  c10::CachingAllocator::setAllocatorSettings(
      concat(join(settings(), ","), ",per_process_memory_fraction:", std::fixed, share));
}

/// Returns how an allocation failed, unless that was for lack of memory.
std::string try_allocating(int gpu) {
  try {
    at::empty({1}, at::Device(at::kCUDA, static_cast<at::DeviceIndex>(gpu))).reset();
    at::accelerator::emptyCache();
  } catch (const c10::Error& error) {
    if (!is_out_of_memory(error)) return first_line(error);
  }
  return "";
}

}  // namespace

// LibTorch reads the share from its settings only once. Without CUDA's headers, the first cap therefore stays.
void start(int gpu, double share) {
  configure(share);
  at::globalContext().lazyInitDevice(at::kCUDA);
  at::accelerator::setDeviceIndex(static_cast<at::DeviceIndex>(gpu));
#ifdef GESSO_CUDA_HEADERS
  c10::cuda::CUDACachingAllocator::setMemoryFraction(share, static_cast<at::DeviceIndex>(gpu));
#endif
  if (std::exchange(started, true)) return;
  if (!expands())
    return fast_path::unsuited(path,
                               under_wsl() ? "they can fail under WSL2" : "the allocator's variable turns them off");
  if (const std::string fault = try_allocating(gpu); !fault.empty()) {
    expanding_failed = true;
    configure(share);
    fast_path::failed(path, concat("Expandable segments fail here with \"", fault,
                                   "\". The allocator does without them, which takes more VRAM."));
  }
}

bool expands() {
  bool last = false;
  for (const std::string& setting : settings()) {
    if (setting.starts_with("expandable_segments:")) last = setting.ends_with("True");
  }
  return last;
}

}  // namespace gesso::gpu_allocator
