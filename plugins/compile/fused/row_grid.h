#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define FUSED_INLINE __device__ __forceinline__
#else
#define FUSED_INLINE inline  // GCC's `flatten` does not reach the lambdas in a function that is always inlined
#endif

/// The arithmetic of the kernels that work a row at a time, written once for the CPU and the GPU.
///
/// A kernel is a struct of arguments. `run<T>(item, team)` does one item of its grid, where T is the element type and
/// the team is whatever shares a row: vector lanes on a CPU, some threads on a GPU. Where all rows are aligned, each
/// thread holds a pack of 16 bytes or more in registers. An index `i` means nothing but to the team's own rows.
///
///     load(p)             a row, in which [i] is a float. Loads come before stores, so that they overlap
///     load_bytes(p)       the same for a row of a byte for every two columns, in which at(i / 2) is a byte
///     load_rotated(p)     the same with each 256 columns multiplied by the Hadamard matrix of `Weight::rotation`
///     store(p, f)         writes f(i) for every i
///     store_both(p, q, f) writes each half of the `Pair` that f(i) returns to a row of its own
///     each(f)             calls f(i) for every i
///     sums(f)             adds up the float or `Pair` that f(i) returns, and gives the result to every member
///     largest(f)          the same for the largest f(i), none of which is negative
///     zeros(p), flush(s)  a row of fp32 sums, to whose [i] the team adds, and which is at p once it is flushed
///     pairs()             the team for every other i, whose `store` writes a `Pair`
///     pieces(n, f)        calls f with a team for each piece of a row of any width n
///     column(i)           the place of i in the whole row
///
/// Kernels that work through a list, and not along a row, have these:
///
///     share(n, f)         calls f(k) for every k below n, each in one member
///     total(x)            the sum of the members' floats or pairs
///     sum_of(n, f)        both in one: the sum of f(k)
///     alone()             a team of this member, for a row of `Team::pack` columns
///     once(f)             calls f in one member
///
/// All arithmetic is in fp32.
namespace fused {

struct Pair {
  float first = 0, second = 0;

  FUSED_INLINE Pair operator+(Pair other) const { return {first + other.first, second + other.second}; }
};

/// A tensor [B, T, H, D] whose last dimension is contiguous. Strides are in elements, and are 0 where it lacks an axis.
struct Rows {
  void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;
  int64_t bytes = 0;
  bool aligned = true;  ///< whether each row is whole packs of 16 bytes

  template <class T>
  FUSED_INLINE T* row(int64_t batch, int64_t token = 0, int64_t head = 0) const {
    return static_cast<T*>(data) + batch * batch_stride + token * token_stride + head * head_stride;
  }

  FUSED_INLINE explicit operator bool() const { return data != nullptr; }
};

/// An operand without data, for a kernel whose packs must also divide this count.
inline Rows whole_packs(int64_t count, int pack) { return {.aligned = count % pack == 0}; }

/// Cuts [B, T, H] into items, each of which is a run of tokens for one head of one image.
///
/// A gradient that sums over tokens is added up within each item, into an fp32 tensor [B, runs, H, D] that `AddUpRuns`
/// then sums. That needs no atomics, and gives the same bits on any number of threads.
struct Grid {
  struct Item {
    uint32_t batch, run, head, begin, end;
  };

  uint32_t batches = 0, tokens = 0, heads = 1;
  int width = 0;
  uint32_t run_length = 1;

  uint32_t runs = (tokens + run_length - 1) / run_length;
  uint32_t items = batches * runs * heads;

  FUSED_INLINE Item operator[](uint32_t index) const {
    const uint32_t row = heads == 1 ? index : index / heads;
    const uint32_t batch = batches == 1 ? 0 : row / runs;
    const uint32_t run = row - batch * runs;
    const uint32_t end = (run + 1) * run_length;
    return {batch, run, index - row * heads, run * run_length, end < tokens ? end : tokens};
  }
};

/// What a kernel asks of its team.
enum class Work : uint8_t {
  rows,     ///< to hold a whole row of the grid's width
  heads,    ///< the same for short rows, of which a warp has several
  pieces,   ///< only `pieces`
  list,     ///< to share a list of packs
  scalars,  ///< to share a short list of single numbers
};

/// Each kernel derives from this, has a `grid`, and lists its `Rows` in `operands()`.
template <Work Asked, int LeastPack = 1>
struct RowWork {
  static constexpr Work work = Asked;
  /// The columns in a thread's pack, so that even the narrowest operand is read or written 16 bytes at a time.
  template <class T>
  static constexpr int pack = LeastPack * sizeof(T) > 16 ? LeastPack : 16 / sizeof(T);
};

template <class To, class From>
FUSED_INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

/// 1 / sqrt(sum / count + epsilon)
FUSED_INLINE float inverse_root_of_mean(float sum, int count, float epsilon) {
#ifdef __CUDACC__
  return rsqrtf(__fdividef(sum, static_cast<float>(count)) + epsilon);
#else
  return 1 / sqrtf(sum / static_cast<float>(count) + epsilon);
#endif
}

/// Of a number from 1 up. A GPU's exact division would take longer than reading the operands does.
FUSED_INLINE float reciprocal(float x) {
#ifdef __CUDACC__
  return __fdividef(1, x);
#else
  return 1 / x;
#endif
}

template <class T, class Team>
FUSED_INLINE void copy_row(const T* from, T* to, const Team& team) {
  const auto x = team.load(from);
  team.store(to, [&](int i) { return x.at(i); });
}

}  // namespace fused
