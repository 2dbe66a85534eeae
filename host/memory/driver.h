#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

/// NVIDIA's driver, loaded by name, so that the host needs none of CUDA's headers. Each GPU must be present.
namespace gesso::driver {

struct Gpu {
  std::string name;
  int capability = 0;  ///< such as 89
  int driver_version = 0;
};

Gpu describe(int gpu);

struct Memory {
  int64_t free = 0, total = 0;
};

/// With the GPU's context already paid for.
Memory memory(int gpu);

/// Page-locks host memory, so that it can be copied in the background. That may be refused, as under WSL2.
bool pin(void* start, size_t bytes);
void unpin(void* start);

/// cuDNN and ATen compile some kernels at run time. The wheel's NVRTC opens its builtins by name and has no search
/// path for them, so they must be loaded already, as `import torch` does in Python.
void preload_runtime_compiler();

}  // namespace gesso::driver
