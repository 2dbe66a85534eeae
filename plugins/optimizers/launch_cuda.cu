#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "step_kernels.h"

namespace optimizers {
namespace {

constexpr int warp_size = 32;
constexpr int warps_per_group = 8;

struct Warp {
  int lane;

  template <class F>
  STEP_INLINE void each(int count, const F& f) const {
#pragma unroll
    for (int i = 0; i < block_size; i += warp_size) {
      if (i + lane < count) f(i + lane);
    }
  }

  template <class F, class Combine>
  STEP_INLINE Moments combined(int count, const F& f, const Combine& combine) const {
    Moments all;
    const auto add = [&](Moments other) { all = {combine(all.mean, other.mean), combine(all.square, other.square)}; };
    each(count, [&](int i) { add(f(i)); });
    for (int distance = warp_size / 2; distance > 0; distance /= 2) {
      add({__shfl_xor_sync(0xffffffff, all.mean, distance), __shfl_xor_sync(0xffffffff, all.square, distance)});
    }
    return all;
  }

  template <class F>
  STEP_INLINE Moments largest(int count, const F& f) const {
    return combined(count, f, [](float a, float b) { return fmaxf(a, b); });
  }

  template <class F>
  STEP_INLINE Moments sums(int count, const F& f) const {
    return combined(count, f, [](float a, float b) { return a + b; });
  }

  template <class F>
  STEP_INLINE void once(const F& f) const {
    __syncwarp();
    if (lane == 0) f();
  }
};

template <class Kernel>
__global__ void run_blocks(const Kernel kernel, const Pass pass) {
  const int64_t block = int64_t{blockIdx.x} * warps_per_group + threadIdx.x / warp_size;
  if (block < pass.blocks) pass.run(kernel, block, Warp{static_cast<int>(threadIdx.x % warp_size)});
}

template <class Kernel>
cudaError_t launch(const Kernel& kernel, const Pass& pass, cudaStream_t stream) {
  const auto groups = static_cast<unsigned>((pass.blocks + warps_per_group - 1) / warps_per_group);
  const cudaLaunchConfig_t grid{groups, warps_per_group * warp_size, 0, stream};
  return cudaLaunchKernelEx(&grid, run_blocks<Kernel>, kernel, pass);
}

}  // namespace

void launch_cuda(const StepKernel& kernel, const Pass& pass, int device, void* stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess)
    status = std::visit([&](const auto& one) { return launch(one, pass, static_cast<cudaStream_t>(stream)); }, kernel);
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the runtime would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

}  // namespace optimizers
