#include <ATen/Parallel.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "in_place_team.h"
#include "launch.h"

namespace fused {
namespace {

struct VectorLanes {
  template <class F>
  FUSED_INLINE void independently(int count, const F& f) const {
#pragma omp simd
    for (int i = 0; i < count; ++i) f(i);
  }

  template <class F>
  FUSED_INLINE void share(int count, const F& f) const {
    for (int i = 0; i < count; ++i) f(i);
  }

  template <class F>
  FUSED_INLINE void once(const F& f) const {
    f();
  }

  template <class Value>
  static Value total(Value own) {
    return own;
  }

  template <class F>
  FUSED_INLINE auto sum_of(int count, const F& f) const {
    // One accumulator for each lane fixes the order of the additions, and lets the compiler vectorise them.
    constexpr int lanes = 32;
    std::array<float, lanes> first{};
    std::array<float, lanes> second{};
    const auto add = [&](int start, int lane) {
      const Pair term{f(start + lane)};
      first[lane] += term.first;
      second[lane] += term.second;
    };
    int start = 0;
    for (; start + lanes <= count; start += lanes) independently(lanes, [&](int lane) { add(start, lane); });
    independently(count - start, [&](int lane) { add(start, lane); });
#pragma GCC unroll 5
    for (int half = lanes / 2; half > 0; half /= 2) {
      independently(half, [&](int lane) {
        first[lane] += first[lane + half];
        second[lane] += second[lane + half];
      });
    }
    if constexpr (std::is_same_v<decltype(f(0)), Pair>) {
      return Pair{first[0], second[0]};
    } else {
      return first[0];
    }
  }

  /// The bits of floats that are not negative sort as the floats do, with NaN on top.
  template <class F>
  FUSED_INLINE float largest_of(int count, const F& f) const {
    int32_t top = 0;
    for (int i = 0; i < count; ++i) top = std::max(top, same_bits<int32_t>(f(i)));
    return same_bits<float>(top);
  }
};

template <class T, class Kernel>
__attribute__((flatten)) void run_items(const Kernel& kernel, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item)
    kernel.template run<T>(kernel.grid[item], InPlace<VectorLanes>{{}, kernel.grid.width});
}

#ifdef __x86_64__
/// The same code for wider vectors.
template <class T, class Kernel>
__attribute__((flatten, target("avx2,fma,f16c"))) void run_items_avx2(const Kernel& kernel, int64_t begin,
                                                                      int64_t end) {
  for (int64_t item = begin; item < end; ++item)
    kernel.template run<T>(kernel.grid[item], InPlace<VectorLanes>{{}, kernel.grid.width});
}
#endif

template <class T, class Kernel>
void launch(const Kernel& kernel) {
  auto* run = run_items<T, Kernel>;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) run = run_items_avx2<T, Kernel>;
#endif
  constexpr int64_t elements_worth_a_thread = 16384;
  const int64_t grain = 1 + elements_worth_a_thread / (int64_t{kernel.grid.run_length} * kernel.grid.width);
  at::parallel_for(0, kernel.grid.items, grain, [&](int64_t begin, int64_t end) { run(kernel, begin, end); });
}

}  // namespace

void launch_cpu(const RowKernel& kernel, Element element) {
  std::visit(
      [&](const auto& arguments) {
        switch (element) {
          case Element::fp32: return launch<float>(arguments);
          case Element::bf16: return launch<c10::BFloat16>(arguments);
          case Element::fp16: return launch<c10::Half>(arguments);
        }
      },
      kernel);
}

}  // namespace fused
