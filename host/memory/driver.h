#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

/// NVIDIA's driver, loaded by name, so that the host needs none of CUDA's headers. A GPU that is named must be present.
namespace gesso::driver {

struct Gpu {
  std::string name;
  int capability = 0;  ///< such as 89
  int driver_version = 0;
};

Gpu describe(int gpu);
/// As 16 bytes. Each MIG instance has its own.
std::string uuid(int gpu);

/// Why LibTorch finds no GPU although the machine has one, and the fix. Empty if it has none, or the user hides them.
std::string why_unusable();

/// Why this build cannot run on that card, and the fix. Empty if it can.
std::string why_unsuited(const Gpu& gpu);

/// "13.0" for 13000.
std::string version_text(int version);

struct Memory {
  int64_t free = 0, total = 0;
};

/// With the GPU's context already paid for.
Memory memory(int gpu);

/// Page-locks RAM, so that it can be copied in the background. That may be refused, as under WSL2.
bool pin(void* start, size_t bytes);
void unpin(void* start);

/// cuDNN and ATen compile some kernels at run time. The wheel's NVRTC opens its builtins by name and has no search
/// path for them, so they must be loaded already, as `import torch` does in Python.
void preload_runtime_compiler();

}  // namespace gesso::driver
