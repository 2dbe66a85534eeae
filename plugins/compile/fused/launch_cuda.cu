#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "cuda_check.h"
#include "launch.h"
#include "thread_teams.h"

namespace fused {
namespace {

constexpr int usual_threads = 256;

template <class Kernel>
using ThreadsFor = Threads<Kernel::work == Work::heads>;

/// A team leaves as a whole, so the shuffles and barriers that follow have all their threads.
template <class Kernel, class Run>
FUSED_INLINE void as_team(const Kernel& kernel, int size, const Run& run) {
  const bool shares_block = size <= warp_size;
  const int shift = __ffs(size) - 1;
  const uint32_t item = shares_block ? blockIdx.x * (usual_threads >> shift) + (threadIdx.x >> shift) : blockIdx.x;
  if (item >= kernel.grid.items) return;
  run(kernel.grid[item], ThreadsFor<Kernel>{static_cast<int>(threadIdx.x) & (shares_block ? size - 1 : -1), size});
}

/// The kernels that hold two packs of each row need more registers, and their teams fit in a warp.
template <class Kernel>
constexpr int block_limit =
    std::is_same_v<Kernel, HalvesForward> || std::is_same_v<Kernel, HalvesBackward> ? 2 * usual_threads : most_threads;

template <class T, class Kernel>
__global__ void __launch_bounds__(block_limit<Kernel>, 1)
    run_aligned(const __grid_constant__ Kernel kernel, int team_size) {
  constexpr int pack = Kernel::template pack<T>;
  as_team(kernel, team_size, [&](const Grid::Item& item, ThreadsFor<Kernel> threads) {
    const int first = threads.member * pack;
    kernel.template run<T>(item, Packed<ThreadsFor<Kernel>, pack>{threads, first, first < kernel.grid.width});
  });
}

template <class T, class Kernel>
__global__ void __launch_bounds__(usual_threads, 1)
    run_unaligned(const __grid_constant__ Kernel kernel, int team_size) {
  as_team(kernel, team_size, [&](const Grid::Item& item, ThreadsFor<Kernel> threads) {
    kernel.template run<T>(item, InPlace<ThreadsFor<Kernel>>{threads, kernel.grid.width});
  });
}

/// For so many packs, in as few turns as a team of at most `most` needs.
template <class Kernel>
int team_for(int packs, int most) {
  const int turns = (packs + most - 1) / most;
  const int wanted = (packs + turns - 1) / turns;
  int size = Kernel::work == Work::heads ? 1 : warp_size;
  while (size < wanted) size += std::min(size, warp_size);
  return size;
}

template <class Kernel, class Function>
void start(Function* function, const Kernel& kernel, int team_size, cudaStream_t stream) {
  const unsigned teams = team_size <= warp_size ? usual_threads / team_size : 1;
  const cudaLaunchConfig_t grid{(kernel.grid.items + teams - 1) / teams, teams * team_size, 0, stream};
  check(cudaLaunchKernelEx(&grid, function, kernel, team_size));
}

template <class T, class Kernel>
void launch(const Kernel& kernel, cudaStream_t stream) {
  constexpr bool holds_rows = Kernel::work == Work::rows || Kernel::work == Work::heads;
  // With runs of tokens there are few items, so each takes all the threads that it can use.
  const int wide = holds_rows || kernel.grid.run_length > 1 ? most_threads : usual_threads;
  const int most = Kernel::work == Work::heads ? warp_size : wide;
  if constexpr (Kernel::work != Work::scalars) {
    const auto operands = kernel.operands();
    const bool aligned = std::all_of(operands.begin(), operands.end(), [](const Rows& rows) { return rows.aligned; });
    const int packs = kernel.grid.width / (Kernel::work == Work::list ? 1 : Kernel::template pack<T>);
    if (aligned && (!holds_rows || packs <= most))
      return start(run_aligned<T, Kernel>, kernel, team_for<Kernel>(packs, most), stream);
  }
  const int columns = Kernel::work == Work::scalars ? usual_threads : kernel.grid.width;
  start(run_unaligned<T, Kernel>, kernel, team_for<Kernel>(columns, std::min(most, usual_threads)), stream);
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
