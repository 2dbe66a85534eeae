#include "memory/driver.h"

#include <dlfcn.h>
#include <gesso/error.h>
#include <gesso/version.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "files/shared_library.h"
#include "util/system.h"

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

const int built_for = static_cast<int>(std::strtol(GESSO_CUDA_MAJOR, nullptr, 10));
const std::string rebuild = "build Gesso from source on this machine: ./dev build chooses a LibTorch that suits it";

bool has_card() {
  std::error_code absent;
  for (const fs::path& device : fs::directory_iterator("/sys/bus/pci/devices", absent)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device / "vendor") >> vendor;
    std::ifstream(device / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;
  }
  return fs::exists("/dev/nvidiactl", absent) || fs::exists("/usr/lib/wsl/lib/libcuda.so.1", absent);
}

std::string explain_start(int status) {
  constexpr int no_device = 100;
  constexpr int stub_library = 34;
  constexpr std::array mismatches{803, 804};
  const std::string visible = variable("CUDA_VISIBLE_DEVICES");
  if (status == no_device && !visible.empty())
    return "CUDA_VISIBLE_DEVICES (" + visible + ") names no GPU that is here. Correct it, or unset it";
  if ((status == no_device || status == stub_library) && !has_card()) return "";
  if (status == stub_library)
    return "libcuda.so.1 is the toolkit's stub, not the driver. Take the stubs folder out of LD_LIBRARY_PATH";
  if (std::ranges::count(mismatches, status) > 0)
    return "the driver's library does not match its kernel module, as after an upgrade. Restart the machine";
  return concat("the driver fails to start, with error ", status,
                ". Check `nvidia-smi`; restarting the machine or the container often helps");
}

}  // namespace

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

std::string why_unusable() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (visible[0] == '\0' || visible[0] == '-')) return "";
  int version = 0;
  try {
    if (const int status = call("cuInit", 0U); status != 0) return explain_start(status);
    require("cuDriverGetVersion", &version);
  } catch (const Error&) {
    return has_card()
               ? "NVIDIA's driver (libcuda.so.1) is missing. Install it; give a container its GPUs with --gpus all"
               : "";
  }
  if (built_for == 0) return "this LibTorch has no CUDA. Unset GESSO_TORCH, and " + rebuild;
  if (version / 1000 >= built_for)
    return "the driver starts, but LibTorch's CUDA runtime does not. Check LD_LIBRARY_PATH for another CUDA's "
           "libraries";
  return concat("the driver supports CUDA ", version_text(version), ", and this Gesso is built for CUDA ", built_for,
                ". Upgrade the driver, or ", rebuild);
}

std::string why_unsuited(const Gpu& gpu) {
  constexpr int turing = 75;
  if (built_for < 13 || gpu.capability >= turing) return "";
  return concat("CUDA ", built_for, " does not support the ", gpu.name, ", of compute capability ",
                gpu.capability / 10.0, ". To use it, ", rebuild);
}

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

std::string uuid(int gpu) {
  std::string bytes(16, '\0');
  require("cuDeviceGetUuid_v2", bytes.data(), handle_of(gpu));
  return bytes;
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
  const fs::path runtime = folder_of_loaded("libcudart.so");
  if (runtime.empty()) return;
  for (const fs::path& folder : {runtime, runtime / "../../cuda_nvrtc/lib"}) {  // CUDA 13's wheels, and CUDA 12's
    std::error_code absent;
    for (const fs::path& file : fs::directory_iterator(folder, absent)) {
      const std::string name = file.filename();
      if (name.starts_with("libnvrtc-builtins.so.") || name.starts_with("libnvrtc.so.")) dlopen(file.c_str(), RTLD_NOW);
    }
  }
}

}  // namespace gesso::driver
