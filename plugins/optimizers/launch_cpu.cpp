#include <ATen/Parallel.h>

#include <numeric>

#include "step_kernels.h"

namespace optimizers {
namespace {

struct VectorLanes {
  template <class F>
  STEP_INLINE void each(int count, const F& f) const {
#pragma omp simd
    for (int i = 0; i < count; ++i) f(i);
  }

  /// The bits of floats that are not negative sort as the floats do, and integers vectorise without fast maths.
  template <class F>
  STEP_INLINE Moments largest(int count, const F& f) const {
    int32_t mean = 0;
    int32_t square = 0;
    for (int i = 0; i < count; ++i) {
      const Moments one = f(i);
      mean = std::max(mean, same_bits<int32_t>(one.mean));
      square = std::max(square, same_bits<int32_t>(one.square));
    }
    return {same_bits<float>(mean), same_bits<float>(square)};
  }

  template <class F>
  STEP_INLINE Moments sums(int count, const F& f) const {
    // One accumulator for each lane fixes the order of the additions, and lets the compiler vectorise them.
    constexpr int lanes = 32;
    std::array<float, lanes> first{};
    std::array<float, lanes> second{};
    for (int start = 0; start < count; start += lanes) {
      each(std::min(lanes, count - start), [&](int lane) {
        const Moments one = f(start + lane);
        first[lane] += one.mean;
        second[lane] += one.square;
      });
    }
    return {std::accumulate(first.begin(), first.end(), 0.0F), std::accumulate(second.begin(), second.end(), 0.0F)};
  }

  template <class F>
  STEP_INLINE void once(const F& f) const {
    f();
  }
};

template <class Kernel>
__attribute__((flatten)) void run_blocks(const Kernel& kernel, const Pass& pass, int64_t begin, int64_t end) {
  for (int64_t block = begin; block < end; ++block) pass.run(kernel, block, VectorLanes());
}

#ifdef __x86_64__
/// The same code for wider vectors.
template <class Kernel>
__attribute__((flatten, target("avx2,fma"))) void run_blocks_avx2(const Kernel& kernel, const Pass& pass, int64_t begin,
                                                                  int64_t end) {
  for (int64_t block = begin; block < end; ++block) pass.run(kernel, block, VectorLanes());
}
#endif

template <class Kernel>
void launch(const Kernel& kernel, const Pass& pass) {
  auto* run = run_blocks<Kernel>;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) run = run_blocks_avx2<Kernel>;
#endif
  constexpr int64_t blocks_worth_a_thread = 64;
  at::parallel_for(0, pass.blocks, blocks_worth_a_thread,
                   [&](int64_t begin, int64_t end) { run(kernel, pass, begin, end); });
}

}  // namespace

void launch_cpu(const StepKernel& kernel, const Pass& pass) {
  std::visit([&](const auto& chosen) { launch(chosen, pass); }, kernel);
}

}  // namespace optimizers
