#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "launch.h"

namespace fused {
namespace {

constexpr int warp_size = 32;
constexpr int block_size = 256;

/// Every lane of the warp gets the total.
__device__ Pair warp_total(Pair value) {
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    value.first += __shfl_xor_sync(0xffffffff, value.first, distance);
    value.second += __shfl_xor_sync(0xffffffff, value.second, distance);
  }
  return value;
}

/// A warp, or a whole block. Neighbouring threads take neighbouring elements.
template <int size>
struct Threads {
  int member;

  template <class F>
  FUSED_INLINE void each(int count, const F& f) const {
#pragma unroll 4
    for (int i = member; i < count; i += size) f(i);
  }

  template <class F>
  FUSED_INLINE Pair sums(int count, const F& f) const {
    Pair total;
    each(count, [&](int i) {
      const Pair term = f(i);
      total.first += term.first;
      total.second += term.second;
    });
    total = warp_total(total);
    if constexpr (size > warp_size) {
      __shared__ float2 by_warp[size / warp_size];
      const int lane = member % warp_size;
      __syncthreads();  // the last sum has been read
      if (lane == 0) by_warp[member / warp_size] = make_float2(total.first, total.second);
      __syncthreads();
      total = warp_total(lane < size / warp_size ? Pair{by_warp[lane].x, by_warp[lane].y} : Pair{});
    }
    return total;
  }

  /// The bits of floats that are not negative sort as the floats do, with NaN on top.
  template <class F>
  FUSED_INLINE float largest(int count, const F& f) const {
    int top = 0;
    each(count, [&](int i) { top = max(top, same_bits<int>(f(i))); });
    for (int distance = warp_size / 2; distance > 0; distance /= 2)
      top = max(top, __shfl_xor_sync(0xffffffff, top, distance));
    if constexpr (size > warp_size) {
      __shared__ int by_warp[size / warp_size];
      __syncthreads();  // the last result has been read
      if (member % warp_size == 0) by_warp[member / warp_size] = top;
      __syncthreads();
      for (const int other : by_warp) top = max(top, other);
    }
    return same_bits<float>(top);
  }
};

template <class T, int team_size, class Kernel>
__global__ void __launch_bounds__(block_size) run_items(const Kernel kernel) {
  // A team leaves as a whole, so the shuffles and barriers that follow have all their threads.
  const int64_t item = int64_t{blockIdx.x} * (block_size / team_size) + threadIdx.x / team_size;
  if (item >= kernel.grid.items) return;
  kernel.template run<T>(kernel.grid[item], Threads<team_size>{static_cast<int>(threadIdx.x % team_size)});
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the runtime would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class T, class Kernel>
void launch(const Kernel& kernel, cudaStream_t stream) {
  const bool warp_each = kernel.grid.width <= block_size;
  const unsigned teams = warp_each ? block_size / warp_size : 1;
  const cudaLaunchConfig_t grid{(static_cast<unsigned>(kernel.grid.items) + teams - 1) / teams, block_size, 0, stream};
  check(cudaLaunchKernelEx(&grid, warp_each ? run_items<T, warp_size, Kernel> : run_items<T, block_size, Kernel>,
                           kernel));
}

}  // namespace

void launch_cuda(const RowKernel& kernel, Element element, int device, void* stream) {
  check(cudaSetDevice(device));
  std::visit(
      [&](const auto& arguments) {
        auto* const queue = static_cast<cudaStream_t>(stream);
        switch (element) {
          case Element::fp32: return launch<float>(arguments, queue);
          case Element::bf16: return launch<__nv_bfloat16>(arguments, queue);
          case Element::fp16: return launch<__half>(arguments, queue);
        }
      },
      kernel);
}

}  // namespace fused
