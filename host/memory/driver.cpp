#include "memory/driver.h"

#include <dlfcn.h>
#include <gesso/error.h>

#include <array>
#include <fstream>

#include "plugins/shared_library.h"

namespace gesso::driver {
namespace {

template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  return load_function<int(Arguments...)>("libcuda.so.1", name)(arguments...);
}

template <class... Arguments>
void require(const char* name, Arguments... arguments) {
  if (const int status = call(name, arguments...); status != 0) {
    fail("The NVIDIA driver answers ", name, " with error ", status, ". Check `nvidia-smi`, or use --device cpu.");
  }
}

int handle_of(int gpu) {
  int handle = 0;
  require("cuInit", 0U);
  require("cuDeviceGet", &handle, gpu);
  return handle;
}

}  // namespace

Gpu describe(int gpu) {
  constexpr int capability_major = 75;
  constexpr int capability_minor = 76;
  const int handle = handle_of(gpu);
  std::array<char, 256> name{};
  int major = 0;
  int minor = 0;
  int version = 0;
  require("cuDeviceGetName", name.data(), static_cast<int>(name.size()), handle);
  require("cuDeviceGetAttribute", &major, capability_major, handle);
  require("cuDeviceGetAttribute", &minor, capability_minor, handle);
  require("cuDriverGetVersion", &version);
  return {.name = name.data(), .capability = 10 * major + minor, .driver_version = version};
}

Memory memory(int gpu) {
  void* context = nullptr;
  size_t free = 0;
  size_t total = 0;
  require("cuDevicePrimaryCtxRetain", &context, handle_of(gpu));
  require("cuCtxSetCurrent", context);
  require("cuMemGetInfo_v2", &free, &total);
  return {.free = static_cast<int64_t>(free), .total = static_cast<int64_t>(total)};
}

bool pin(void* start, size_t bytes) {
  constexpr unsigned portable = 1;
  return call("cuMemHostRegister_v2", start, bytes, portable) == 0;
}

void unpin(void* start) { call("cuMemHostUnregister", start); }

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

}  // namespace gesso::driver
