// The card's properties, errors and kernel launches, as the runtime, the driver and NVML show them.

#include <dlfcn.h>
#include <driver_types.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <map>
#include <utility>

#include "mock.h"

namespace mock {
namespace {

std::atomic<int> lasting_error = 0;
thread_local int last_error = 0;
thread_local int current_device = 0;

struct Configuration {
  dim3 grid, block;
  size_t shared = 0;
  Stream stream = nullptr;
};
thread_local Configuration next_launch;

int most_shared_bytes() {
  return (settings().card.shared_kibibytes - (settings().card.capability >= 80 ? 1 : 0)) << 10;
}

cudaDeviceProp properties() {
  const Card& card = settings().card;
  cudaDeviceProp all{};
  card.name.copy(all.name, sizeof all.name - 1);
  all.totalGlobalMem = card.bytes;
  all.major = card.capability / 10;
  all.minor = card.capability % 10;
  all.multiProcessorCount = card.processors;
  all.warpSize = 32;
  all.maxThreadsPerBlock = all.maxThreadsDim[0] = all.maxThreadsDim[1] = 1024;
  all.maxThreadsDim[2] = 64;
  all.maxGridSize[0] = INT32_MAX;
  all.maxGridSize[1] = all.maxGridSize[2] = 65535;
  all.maxThreadsPerMultiProcessor = card.capability == 75 ? 1024 : (card.capability == 90 ? 2048 : 1536);
  all.maxBlocksPerMultiProcessor = 16;
  all.regsPerBlock = all.regsPerMultiprocessor = 1 << 16;
  all.sharedMemPerBlock = 48 << 10;
  all.sharedMemPerBlockOptin = most_shared_bytes();
  all.sharedMemPerMultiprocessor = static_cast<size_t>(card.shared_kibibytes) << 10;
  all.l2CacheSize = 32 << 20;
  all.unifiedAddressing = 1;
  return all;
}

int attribute(int which) {
  const cudaDeviceProp all = properties();
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return all.major;
    case cudaDevAttrComputeCapabilityMinor: return all.minor;
    case cudaDevAttrMultiProcessorCount: return all.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerBlock: return all.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return all.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return all.maxGridSize[0];
    case cudaDevAttrWarpSize: return all.warpSize;
    case cudaDevAttrMaxSharedMemoryPerBlock: return static_cast<int>(all.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return most_shared_bytes();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return static_cast<int>(all.sharedMemPerMultiprocessor);
    default: return 0;
  }
}

const char* error_text(int code) {
  static const auto* const texts = new std::map<int, const char*>{
      {cudaSuccess, "no error"},
      {cudaErrorInvalidValue, "invalid argument"},
      {cudaErrorMemoryAllocation, "out of memory"},
      {cudaErrorInvalidConfiguration, "invalid configuration argument"},
      {cudaErrorInvalidDevice, "invalid device ordinal"},
      {cudaErrorECCUncorrectable, "uncorrectable ECC error encountered"},
      {cudaErrorIllegalAddress, "an illegal memory access was encountered"},
      {cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"},
      {cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"}};
  return texts->contains(code) ? texts->at(code) : "unknown error";
}

int launch_kernel(const Configuration& c) {
  const int64_t threads = int64_t{c.block.x} * c.block.y * c.block.z;
  if (std::min({c.grid.x, c.grid.y, c.grid.z}) == 0 || c.grid.x > INT32_MAX || std::max(c.grid.y, c.grid.z) > 65535 ||
      threads == 0 || threads > 1024 || std::cmp_greater(c.shared, most_shared_bytes())) {
    complain("a launch has sizes that the card refuses");
    return fail(cudaErrorInvalidConfiguration);
  }
  const Operation* operation = Operation::current();
  const bool own = operation != nullptr && operation->name == "row kernel";
  if (fault(own ? "own-launch-memory" : "launch-memory", /*once=*/true)) return fail(cudaErrorMemoryAllocation);
  const bool flash = operation != nullptr && operation->name == "_scaled_dot_product_flash_attention";
  return flash && fault("flash-memory", /*once=*/true) ? fail(cudaErrorMemoryAllocation) : launch(c.stream);
}

int missing_function() {
  complain("a function of the driver is called that the mock lacks");
  return cudaErrorNotSupported;
}

int give(auto* place, auto value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

int fail(int code) { return code == cudaSuccess ? code : last_error = code; }
void end_context(int code) { lasting_error = code; }
int context_error() { return lasting_error; }

// The mock's functions declare their arguments only up to the last that they read, as the calling convention allows.
// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier)
#pragma GCC visibility push(default)
extern "C" {

int cudaPeekAtLastError() { return lasting_error != 0 ? lasting_error.load() : last_error; }
int cudaGetLastError() {
  const int code = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return code;
}
const char* cudaGetErrorString(int code) { return error_text(code); }
const char* cudaGetErrorName(int code) { return error_text(code); }

int cudaGetDeviceCount(int* count) { return give(count, settings().gpus); }
int cudaGetDevice(int* device) { return give(device, current_device); }
int cudaSetDevice(int device) {
  return device < settings().gpus ? give(&current_device, device) : fail(cudaErrorInvalidDevice);
}
int cudaDriverGetVersion(int* version) { return give(version, settings().driver_version); }
int cudaRuntimeGetVersion(int* version) { return give(version, 13000); }
int cudaGetDeviceProperties(cudaDeviceProp* all) { return give(all, properties()); }
int cudaDeviceGetAttribute(int* value, int which) { return give(value, attribute(which)); }
int cudaDeviceCanAccessPeer(int* can) { return give(can, 0); }
int cudaDeviceGetPCIBusId(char* text, int size) { return std::snprintf(text, size, "0000:01:00.0") > 0 ? 0 : 1; }

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/, uint64_t /*flags*/,
                                     int* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&missing_function);
  return result != nullptr ? give(result, cudaDriverEntryPointSuccess) : 0;
}

// The code that nvcc generates calls these.
void* __cudaRegisterFatBinary(void* binary) { return binary; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
char __cudaInitModule() { return 1; }
int __cudaGetKernel(const void** kernel, const void* stub) { return give(kernel, stub); }
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, Stream stream) {
  return give(&next_launch, Configuration{grid, block, shared, stream});
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, Stream* stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared = next_launch.shared;
  return give(stream, next_launch.stream);
}
int __cudaLaunchKernel(const void* /*kernel*/, dim3 grid, dim3 block, void** /*arguments*/, size_t shared,
                       Stream stream) {
  return launch_kernel({grid, block, shared, stream});
}
int cudaLaunchKernel(const void* /*kernel*/, dim3 grid, dim3 block, void** /*arguments*/, size_t shared,
                     Stream stream) {
  return launch_kernel({grid, block, shared, stream});
}
int cudaLaunchKernelExC(const cudaLaunchConfig_t* c) {
  return launch_kernel({c->gridDim, c->blockDim, c->dynamicSmemBytes, c->stream});
}

int cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->maxDynamicSharedSizeBytes = most_shared_bytes();
  attributes->ptxVersion = settings().card.capability == 89 ? 86 : settings().card.capability;  // as in the wheel
  return give(&attributes->binaryVersion, attributes->ptxVersion);
}
int cudaFuncSetAttribute(const void* /*kernel*/, int which, int value) {
  return which == cudaFuncAttributeMaxDynamicSharedMemorySize && value > most_shared_bytes()
             ? fail(cudaErrorInvalidValue)
             : 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return give(blocks, 2); }

int cuInit() { return 0; }
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuDeviceGetName(char* name, int size) { return std::snprintf(name, size, "%s", properties().name) > 0 ? 0 : 1; }
int cuDeviceGetUuid_v2(char* bytes, int index) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return std::snprintf(bytes, 16, "%d of %s", index, visible != nullptr ? visible : "all") > 0 ? 0 : 1;
}
int cuDeviceGetAttribute(int* value, int which) { return give(value, attribute(which)); }
int cuDevicePrimaryCtxRetain(void** context) { return give(context, &lasting_error); }
int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* /*flags*/, int* active) { return give(active, 1); }
int cuCtxGetCurrent(void** context) { return give(context, &lasting_error); }
int cuCtxSetCurrent() { return 0; }
int cuGetErrorString(int code, const char** text) { return give(text, error_text(code)); }

// For the kernels that LibTorch compiles as it runs, with the real NVRTC.
int cuModuleLoadData() { return 0; }
int cuModuleGetFunction(void** function) { return give(function, &lasting_error); }
int cuLaunchKernel(void* /*function*/, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                   unsigned z, unsigned shared, Stream stream) {
  return launch_kernel({{grid_x, grid_y, grid_z}, {x, y, z}, shared, stream});
}

// LibTorch asks NVML when it reports a lack of memory, and looks all of these up at once.
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2() { return 0; }
int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* count) { return give(count, 0U); }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }
int nvmlDeviceGetGpuFabricInfoV() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return missing_function(); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return missing_function(); }
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

}  // namespace mock
