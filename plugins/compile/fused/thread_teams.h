#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "in_place_team.h"

/// A GPU's teams. row_grid.h says what they do.
namespace fused {

inline constexpr int warp_size = 32;
/// It leaves each thread 80 registers, and holds a row of 6,144 16-bit values.
inline constexpr int most_threads = 768;

FUSED_INLINE float shuffled(unsigned lanes, float value, int distance) {
  return __shfl_xor_sync(lanes, value, distance);
}
FUSED_INLINE Pair shuffled(unsigned lanes, Pair value, int distance) {
  return {shuffled(lanes, value.first, distance), shuffled(lanes, value.second, distance)};
}

/// The bits of floats that are not negative sort as the floats do, with NaN on top.
FUSED_INLINE float larger(float a, float b) { return same_bits<int>(a) > same_bits<int>(b) ? a : b; }

/// A warp, or a whole block of warps; or if `InWarp`, a power of two of a warp's lanes.
template <bool InWarp>
struct Threads {
  int member, size;

  template <class F>
  FUSED_INLINE void share(int count, const F& f) const {
#pragma unroll 1
    for (int k = member; k < count; k += size) f(k);
  }

  template <class F>
  FUSED_INLINE void independently(int count, const F& f) const {
    share(count, f);
  }

  template <class F>
  FUSED_INLINE void once(const F& f) const {
    if (member == 0) f();
  }

  template <class Value>
  FUSED_INLINE Value total(Value own) const {
    return combined(own, [](Value a, Value b) { return a + b; });
  }

  FUSED_INLINE float top(float own) const {
    return combined(own, [](float a, float b) { return larger(a, b); });
  }

  template <class F>
  FUSED_INLINE auto sum_of(int count, const F& f) const {
    decltype(f(0)) own{};
    share(count, [&](int k) { own = own + f(k); });
    return total(own);
  }

  template <class F>
  FUSED_INLINE float largest_of(int count, const F& f) const {
    float own = 0;
    share(count, [&](int k) { own = larger(own, f(k)); });
    return top(own);
  }

  /// Zero must be neutral.
  template <class Value, class Combine>
  FUSED_INLINE Value combined(Value value, const Combine& combine) const {
    const int lane = static_cast<int>(threadIdx.x % warp_size);
    if constexpr (InWarp) {
      const unsigned lanes = 0xffffffff >> (warp_size - size) << (lane - member);
#pragma unroll 1
      for (int distance = size / 2; distance > 0; distance /= 2)
        value = combine(value, shuffled(lanes, value, distance));
    } else {
      const auto in_warp = [&] {
#pragma unroll
        for (int distance = warp_size / 2; distance > 0; distance /= 2)
          value = combine(value, shuffled(0xffffffff, value, distance));
      };
      in_warp();
      if (size == warp_size) return value;
      using Bits = std::conditional_t<sizeof(Value) == 4, uint32_t, uint64_t>;
      __shared__ Bits by_warp[most_threads / warp_size];
      __syncthreads();  // the last result has been read
      if (lane == 0) by_warp[threadIdx.x / warp_size] = same_bits<Bits>(value);
      __syncthreads();
      value = same_bits<Value>(lane * warp_size < size ? by_warp[lane] : 0);
      in_warp();
    }
    return value;
  }
};

/// Elements in registers, which come and go 16 bytes at a time.
template <class T, int Count>
struct Registers {
  static constexpr int loads = Count * sizeof(T) / sizeof(uint4);
  static_assert(loads * sizeof(uint4) == Count * sizeof(T));
  static constexpr int in_word = 4 / sizeof(T);
  static constexpr int bits = 32 / in_word;
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

  uint32_t words[Count / in_word] = {};

  FUSED_INLINE T at(int i) const { return same_bits<T>(static_cast<Bits>(words[i / in_word] >> (i % in_word * bits))); }
  FUSED_INLINE float operator[](int i) const { return static_cast<float>(at(i)); }

  /// Where it is still zero.
  FUSED_INLINE void set(int i, T value) {
    words[i / in_word] |= uint32_t{same_bits<Bits>(value)} << (i % in_word * bits);
  }

  FUSED_INLINE void read(const T* from) {
#pragma unroll
    for (int k = 0; k < loads; ++k) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[k];
      words[4 * k] = four.x;
      words[4 * k + 1] = four.y;
      words[4 * k + 2] = four.z;
      words[4 * k + 3] = four.w;
    }
  }

  FUSED_INLINE void write(T* to) const {
#pragma unroll
    for (int k = 0; k < loads; ++k)
      reinterpret_cast<uint4*>(to)[k] = make_uint4(words[4 * k], words[4 * k + 1], words[4 * k + 2], words[4 * k + 3]);
  }
};

/// Each thread holds `Pack` neighbouring columns. One that is past the row's end only takes part in the sums.
template <class Members, int Pack, int Step = 1>
struct Packed : Members {
  static constexpr int pack = Pack;
  int first;  ///< column
  bool active;

  struct Sums {
    float values[Pack];
    float* home;
    FUSED_INLINE float& operator[](int i) { return values[i]; }
    FUSED_INLINE float operator[](int i) const { return values[i]; }
  };

  template <class T>
  FUSED_INLINE Registers<T, Pack> load(const T* data) const {
    Registers<T, Pack> row;
    if (active) row.read(data + first);
    return row;
  }

  FUSED_INLINE auto load_bytes(const uint8_t* data) const {
    Registers<uint8_t, Pack / 2> row;
    if (active) row.read(data + first / 2);
    return row;
  }

  /// One step for each of the four base-4 digits of a column: two within the thread, and two among 16 of them.
  template <class T>
  FUSED_INLINE Sums load_rotated(const T* data) const {
    static_assert(Pack == 16);
    const auto loaded = load(data);
    Sums row{};
#pragma unroll
    for (int i = 0; i < Pack; ++i) row[i] = loaded[i] / 16;
#pragma unroll
    for (int digit = 1; digit <= 4; digit *= 4) {
      const Sums x = row;
#pragma unroll
      for (int i = 0; i < Pack; ++i) row[i] = (x[i] - x[i ^ 3 * digit]) + (x[i ^ digit] + x[i ^ 2 * digit]);
#pragma unroll
      for (float& own : row.values) {
        const float opposite = shuffled(0xffffffff, own, 3 * digit);
        own = (own - opposite) + shuffled(0xffffffff, own + opposite, digit);
      }
    }
    return row;
  }

  FUSED_INLINE int column(int i) const { return first + i; }

  template <class F>
  FUSED_INLINE void each(const F& f) const {
    if (!active) return;
#pragma unroll
    for (int i = 0; i < Pack; i += Step) f(i);
  }

  template <class T, class F>
  FUSED_INLINE void store(T* data, const F& f) const {
    Registers<T, Pack> row;
    each([&](int i) {
      T values[Step];
      put<Step>(values, f(i));
      row.set(i, values[0]);
      if constexpr (Step == 2) row.set(i + 1, values[1]);
    });
    if (active) row.write(data + first);
  }

  template <class T, class F>
  FUSED_INLINE void store_both(T* one, T* other, const F& f) const {
    Pair both[Pack];
    each([&](int i) { both[i] = f(i); });
    store(one, [&](int i) { return both[i].first; });
    store(other, [&](int i) { return both[i].second; });
  }

  template <class F>
  FUSED_INLINE auto sums(const F& f) const {
    decltype(f(0)) own{};
    each([&](int i) { own = own + f(i); });
    return this->total(own);
  }

  template <class F>
  FUSED_INLINE float largest(const F& f) const {
    float own = 0;
    each([&](int i) { own = larger(own, f(i)); });
    return this->top(own);
  }

  FUSED_INLINE Sums zeros(float* data) const { return {{}, data}; }
  FUSED_INLINE void flush(const Sums& sums) const {
    Packed<Members, Pack>{*this, first, active}.store(sums.home, [&](int i) { return sums.values[i]; });
  }

  FUSED_INLINE Packed<Members, Pack, 2> pairs() const { return {*this, first, active}; }
  FUSED_INLINE Packed alone() const { return {{0, 1}, 0, true}; }

  template <class F>
  FUSED_INLINE void pieces(int width, const F& f) const {
#pragma unroll 1
    for (int start = 0; start < width; start += this->size * Pack) {
      const int own = start + this->member * Pack;
      f(Packed{*this, own, own < width});
    }
  }
};

}  // namespace fused
