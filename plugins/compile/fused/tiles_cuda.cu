#include "cuda_check.h"
#include "int8_product.h"
#include "lora_gradients.h"

namespace fused::tiles {
namespace {

template <class T, bool RightByDepth>
__global__ void __launch_bounds__(128, 2) int8_product(const __grid_constant__ Int8Product product) {
  using Tile = Int8Tile<T, RightByDepth>;
  __shared__ typename Tile::Stage ring[Tile::stages];
  Tile(product).run(ring);
}

template <class T>
__global__ void __launch_bounds__(256) lora_gradients(const __grid_constant__ LoraGradients all) {
  using Strip = GradientStrip<T>;
  __shared__ typename Strip::Sums by_warp;
  int job = 0;
  int block = static_cast<int>(blockIdx.x);
  for (; block >= Strip::blocks(all.jobs[job]); ++job) block -= Strip::blocks(all.jobs[job]);
  Strip{all.jobs[job], all.tokens, block}.run(by_warp);
}

constexpr int transposed_side = 64;

/// Each thread reads 16 bytes of a row, and writes 16 of a column.
__global__ void __launch_bounds__(256) transpose(const Transpose t) {
  __shared__ uint32_t tile[transposed_side][transposed_side / 4 + 1];
  const int across = (t.columns + transposed_side - 1) / transposed_side;
  const int64_t row = static_cast<int>(blockIdx.x) / across * int64_t{transposed_side};
  const int64_t column = static_cast<int>(blockIdx.x) % across * int64_t{transposed_side};
  const int line = static_cast<int>(threadIdx.x / 4);
  const int first = static_cast<int>(threadIdx.x % 4 * 16);
  if (row + line < t.rows && column + first < t.columns) {
    const uint4 four = *reinterpret_cast<const uint4*>(t.from + (row + line) * t.columns + column + first);
    uint32_t* words = &tile[line][first / 4];
    words[0] = four.x;
    words[1] = four.y;
    words[2] = four.z;
    words[3] = four.w;
  }
  __syncthreads();
  if (column + line >= t.columns || row + first >= t.rows) return;
  uint32_t words[4] = {};
#pragma unroll
  for (int k = 0; k < 16; ++k) words[k / 4] |= (tile[first + k][line / 4] >> (line % 4 * 8) & 0xff) << (k % 4 * 8);
  *reinterpret_cast<uint4*>(t.to + (column + line) * t.rows + row + first) =
      make_uint4(words[0], words[1], words[2], words[3]);
}

template <class Function, class Arguments>
void start(Function* function, const Arguments& arguments, int blocks, int threads, cudaStream_t stream) {
  const cudaLaunchConfig_t grid{static_cast<unsigned>(blocks), static_cast<unsigned>(threads), 0, stream};
  check(cudaLaunchKernelEx(&grid, function, arguments));
}

template <class T>
void launch(const Int8Product& p, cudaStream_t stream) {
  using Tile = Int8Tile<T, false>;
  start(p.right_by_depth ? int8_product<T, true> : int8_product<T, false>, p,
        Tile::tiles(p.rows) * Tile::tiles(p.columns), Tile::threads, stream);
}

template <class T>
void launch(const LoraGradients& all, cudaStream_t stream) {
  int blocks = 0;
  for (int job = 0; job < all.count; ++job) blocks += GradientStrip<T>::blocks(all.jobs[job]);
  start(lora_gradients<T>, all, blocks, 32 * GradientStrip<T>::warps, stream);
}

template <class T>
void launch(const Transpose& t, cudaStream_t stream) {
  const auto tiles = [](int length) { return (length + transposed_side - 1) / transposed_side; };
  start(transpose, t, tiles(t.rows) * tiles(t.columns), 4 * transposed_side, stream);
}

}  // namespace

void launch_cuda(const Kernel& kernel, Element element, int device, void* stream) {
  check(cudaSetDevice(device));
  auto* const queue = static_cast<cudaStream_t>(stream);
  std::visit(
      [&](const auto& one) {
        element == Element::fp16 ? launch<__half>(one, queue) : launch<__nv_bfloat16>(one, queue);
      },
      kernel);
}

}  // namespace fused::tiles
