#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace fused {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the runtime would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

}  // namespace fused
