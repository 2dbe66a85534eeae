#include "memory/device.h"

#include <ATen/DeviceAccelerator.h>
#include <dlfcn.h>
#include <gesso/error.h>

#include <fstream>

#include "memory/pool.h"
#include "plugins/shared_library.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 3> type_names{
    {{"fp32", at::kFloat}, {"fp16", at::kHalf}, {"bf16", at::kBFloat16}}};

int64_t gpu_count() { return at::hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0; }

/// Asks the driver, so that the host needs none of CUDA's headers.
bool has_bf16(at::Device gpu) {
  constexpr int compute_capability_major = 75;
  constexpr int ampere = 8;
  const char* driver = "libcuda.so.1";
  int handle = 0;
  int major = 0;
  load_function<int(unsigned)>(driver, "cuInit")(0);
  load_function<int(int*, int)>(driver, "cuDeviceGet")(&handle, gpu.index());
  load_function<int(int*, int, int)>(driver, "cuDeviceGetAttribute")(&major, compute_capability_major, handle);
  return major >= ampere;
}

/// cuDNN and ATen compile some kernels at run time. The wheel's NVRTC opens its builtins by name and has no search
/// path for them, so they must be loaded already, as `import torch` does in Python.
void preload_runtime_compiler() {
  std::ifstream maps("/proc/self/maps");
  std::string line;
  while (std::getline(maps, line) && line.find("/libcudart.so") == std::string::npos) {
  }
  if (!maps) return;
  const fs::path runtime = fs::path(line.substr(line.find('/'))).parent_path();
  for (const fs::path& folder : {runtime, runtime / "../../cuda_nvrtc/lib"}) {  // CUDA 13's wheels, and CUDA 12's
    std::error_code absent;
    for (const fs::path& file : fs::directory_iterator(folder, absent)) {
      const std::string name = file.filename();
      if (name.starts_with("libnvrtc-builtins.so.") || name.starts_with("libnvrtc.so.")) dlopen(file.c_str(), RTLD_NOW);
    }
  }
}

/// What the system could give without swapping, within the container's limit.
int64_t available_host_bytes() {
  int64_t available = std::numeric_limits<int64_t>::max();
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (word == "MemAvailable:" && meminfo >> available) available *= 1024;
  }
  for (const char* file : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(file) >> limit) available = std::min(available, limit);
  }
  return available;
}

}  // namespace

Device::Device(const std::string& name) {
  if (name == "cpu" || (name == "auto" && gpu_count() == 0)) return;
  const std::string index = name == "auto" || name == "cuda" ? "0" : (name.starts_with("cuda:") ? name.substr(5) : "");
  if (index.empty() || index.size() > 2 || index.find_first_not_of("0123456789") != std::string::npos) {
    fail("The device \"", name, "\" is not known. Use auto, cpu, cuda, or cuda:1 for the second GPU.");
  }
  device_ = at::Device(at::kCUDA, static_cast<at::DeviceIndex>(std::stoi(index)));
}

bool Device::present() const { return device_.is_cpu() || device_.index() < gpu_count(); }

at::ScalarType Device::compute_type(const std::optional<std::string>& precision) const {
  if (device_.is_cpu()) return type_named(precision.value_or("fp32"));
  const bool capable = !present() || has_bf16(device_);
  if (precision == "bf16" && !capable) {
    fail("train.precision is bf16, but ", device_, " is older than Ampere and has no bf16. Use \"fp16\".");
  }
  return type_named(precision.value_or(capable ? "bf16" : "fp16"));
}

std::optional<int64_t> Device::usable_bytes() const {
  // Room for the libraries' workspaces and for fragmentation, which the trace does not see.
  constexpr int64_t margin = int64_t{512} << 20;
  if (!present()) return std::nullopt;
  if (device_.is_cpu()) return available_host_bytes() - margin;
  at::globalContext().lazyInitDevice(at::kCUDA);
  return static_cast<int64_t>(at::accelerator::getMemoryInfo(device_.index()).first) - margin;
}

void Device::activate() const {
  if (!present()) {
    fail("The device is ", device_, ", but LibTorch finds ", counted(gpu_count(), "GPU"),
         " here. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu.");
  }
  if (device_.is_cpu()) return pool::install();
  preload_runtime_compiler();
  at::globalContext().lazyInitDevice(at::kCUDA);
  at::accelerator::setDeviceIndex(device_.index());
  at::globalContext().setAllowTF32CuDNN(false);  // fp32 means fp32
}

void Device::synchronize() const {
  if (device_.is_cuda()) at::accelerator::synchronizeDevice(device_.index());
}

int64_t Device::peak_bytes() const {
  return device_.is_cpu() ? pool::peak_bytes()
                          : at::accelerator::getDeviceStats(device_.index()).allocated_bytes[0].peak;
}

void Device::restart_peak() const {
  device_.is_cpu() ? pool::restart_peak() : at::accelerator::resetPeakStats(device_.index());
}

void Device::release_unused() const { device_.is_cpu() ? pool::release_unused() : at::accelerator::emptyCache(); }

at::ScalarType type_named(const std::string& name) {
  return std::ranges::find(type_names, name, [](const auto& entry) { return entry.first; })->second;
}

std::string name_of(at::ScalarType type) {
  return std::string(std::ranges::find(type_names, type, [](const auto& entry) { return entry.second; })->first);
}

}  // namespace gesso
