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
#define __host__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct Index {
  unsigned x;
};
#define threadIdx (Index{warps::place().thread})
#define blockIdx (Index{warps::place().block})

struct alignas(8) uint2 {
  uint32_t x, y;
};
inline uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

using std::min;
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
#define __expf std::exp

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= static_cast<uint32_t>(bytes >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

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
