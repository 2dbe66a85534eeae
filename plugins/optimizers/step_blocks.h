#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define STEP_INLINE __device__ __forceinline__
#define STEP_ANYWHERE __host__ __device__
#else
#define STEP_INLINE inline __attribute__((always_inline))
#define STEP_ANYWHERE
#endif

/// The arithmetic of the optimizers that are one pass over many tensors, written once for the CPU and the GPU.
///
/// The unit of work is a block of one tensor, which a team shares: vector lanes on a CPU, a warp on a GPU. A team has
///
///     each(n, f)       calls f(i) for every i below n
///     largest(n, f)    the largest of each half of the `Moments` that f(i) returns
///     sums(n, f)       the same for their sums
///     once(f)          calls f in one member, after all have come this far
namespace optimizers {

inline constexpr int block_size = 256;

/// The running mean of the gradient and of its square.
struct Moments {
  float mean = 0, square = 0;
};

inline constexpr int most_states = 5;

/// One tensor of a pass.
struct Entry {
  void *value, *gradient;
  void* states[most_states];  ///< in the order of the kernel's `state_names`; null where it has none
  int64_t elements;
  int64_t first_block;    ///< within the pass
  int64_t first_element;  ///< within the whole parameter
  uint64_t seed;
  float rate;
  bool bf16;
};

/// 32 well-mixed bits from a counter (Chris Wellons' constants).
STEP_INLINE uint32_t mixed(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x7feb352dU;
  x = (x ^ (x >> 15)) * 0x846ca68bU;
  return x ^ (x >> 16);
}

template <class To, class From>
STEP_INLINE To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

STEP_INLINE float widened(float x) { return x; }
STEP_INLINE float widened(uint16_t bf16) { return same_bits<float>(uint32_t{bf16} << 16); }

STEP_INLINE void store(float& to, float x, uint32_t /*dice*/) { to = x; }
/// Rounds away from zero with the probability that makes the mean right.
STEP_INLINE void store(uint16_t& to, float x, uint32_t dice) {
  to = static_cast<uint16_t>((same_bits<uint32_t>(x) + (dice & 0xffff)) >> 16);
}

using StateNames = std::array<const char*, most_states>;

struct Block {
  const Entry& entry;
  int64_t index;       ///< within the tensor
  float factor, most;  ///< of the gradients

  STEP_INLINE int count() const {
    const int64_t left = entry.elements - index * block_size;
    return left < block_size ? static_cast<int>(left) : block_size;
  }

  template <class T>
  STEP_INLINE T* part(void* tensor) const {
    return static_cast<T*>(tensor) + index * block_size;
  }

  template <class T>
  STEP_INLINE T* state(int which) const {
    return entry.states[which] != nullptr ? part<T>(entry.states[which]) : nullptr;
  }

  template <class T>
  STEP_INLINE float gradient(int i) const {
    const float scaled = factor * widened(part<T>(entry.gradient)[i]);
    return fabsf(scaled) > most ? copysignf(most, scaled) : scaled;
  }

  /// Element i's dice are mixed(first_dice() + i).
  STEP_INLINE uint32_t first_dice() const {
    const auto place = static_cast<uint32_t>(entry.first_element / block_size + index);
    return mixed(mixed(place + static_cast<uint32_t>(entry.seed)) ^ static_cast<uint32_t>(entry.seed >> 32));
  }
};

}  // namespace optimizers
