#pragma once

// As much of CUDA C++ as the kernels use, on emulated warps.

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <string>
#include <variant>

#include "warps.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another

struct Index {
  unsigned x;
};
#define threadIdx (Index{warps::place().thread})
#define blockIdx (Index{warps::place().block})

struct float2 {
  float x, y;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
using std::max;

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int distance) {
  return std::bit_cast<T>(
      warps::exchange(mask, std::bit_cast<uint32_t>(value), (threadIdx.x % warps::warp_size) ^ distance));
}
inline void __syncwarp() { __shfl_xor_sync(0xffffffff, 0, 0); }
inline void __syncthreads() { warps::barrier(); }

enum cudaError_t : uint8_t { cudaSuccess };
using cudaStream_t = struct Unused*;

struct cudaLaunchConfig_t {
  unsigned blocks, threads;
  size_t shared_bytes;
  cudaStream_t stream;
};

inline cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "no error"; }

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* grid, Kernel kernel, const Arguments&... arguments) {
  warps::run_grid(grid->blocks, grid->threads, [&] { kernel(arguments...); });
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
