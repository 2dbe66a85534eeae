#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define FUSED_INLINE __device__ __forceinline__
#else
#define FUSED_INLINE inline __attribute__((always_inline))
#endif

/// The arithmetic of the kernels that work a row at a time, written once for the CPU and the GPU.
///
/// A kernel is a struct of arguments. `run<T>(item, team)` does one item of its grid, where T is the element type and
/// the team is whatever shares a row: vector lanes on a CPU, a warp or a thread block on a GPU. A team has
///
///     each(n, f)    calls f(i) for every i below n
///     sums(n, f)    adds up the `Pair` that f(i) returns, and gives the result to every member
///     largest(n, f) the same for the largest f(i), none of which is negative
///
/// For one n, index i always falls to the same member. All arithmetic is in fp32.
namespace fused {

struct Pair {
  float first = 0, second = 0;
};

/// A tensor [B, T, H, D] whose last dimension is contiguous. Strides are in elements, and are 0 where it lacks an axis.
struct Rows {
  void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;

  template <class T>
  FUSED_INLINE T* row(int64_t batch, int64_t token = 0, int64_t head = 0) const {
    return static_cast<T*>(data) + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

/// Cuts [B, T, H] into items, each of which is a run of tokens for one head of one image.
///
/// A gradient that sums over tokens is added up within each item, into a zeroed fp32 tensor [B, runs, H, D] that the
/// caller then sums. That needs no atomics, and gives the same bits on any number of threads.
struct Grid {
  static constexpr int64_t run_length = 8;

  struct Item {
    int64_t batch, run, head, begin, end;
  };

  int64_t batches = 0, tokens = 0, heads = 1;
  int width = 0;

  int64_t runs = (tokens + run_length - 1) / run_length;
  int64_t items = batches * runs * heads;

  FUSED_INLINE Item operator[](int64_t index) const {
    const int64_t run = index / heads % runs;
    const int64_t end = (run + 1) * run_length;
    return {index / heads / runs, run, index % heads, run * run_length, end < tokens ? end : tokens};
  }
};

template <class To, class From>
FUSED_INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace fused
