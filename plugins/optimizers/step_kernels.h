#pragma once

#include <cmath>
#include <cstdint>
#include <variant>

#ifdef __CUDACC__
#define STEP_INLINE __device__ __forceinline__
#else
#define STEP_INLINE inline __attribute__((always_inline))
#endif

/// The arithmetic of the optimizers that are one pass over many tensors, written once for the CPU and the GPU.
///
/// The unit of work is a block of one tensor, which a team shares: vector lanes on a CPU, a warp on a GPU. A team has
///
///     each(n, f)       calls f(i) for every i below n
///     largest(n, f)    the largest of each half of the `Moments` that f(i) returns
///     once(f)          calls f in one member, after all have come this far
namespace optimizers {

inline constexpr int block_size = 256;

/// The running mean of the gradient and of its square.
struct Moments {
  float mean = 0, square = 0;
};

/// One tensor of a pass. 8-bit moments come with a scale for each block.
struct Entry {
  void *value, *gradient, *means, *squares;
  float *mean_scales, *square_scales;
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

/// A value from 0 to `most` as a whole number. Rounding to the nearest would freeze a slow average.
STEP_INLINE int code_of(float value, int most, uint32_t dice) {
  const auto code = static_cast<int>(value + (static_cast<float>(static_cast<int>(dice & 0xff)) + 0.5F) / 256);
  return code < most ? code : most;
}

struct AdamW {
  static constexpr bool has_mean = true, has_square = true;
  float mean_share, square_share;  ///< 1 - beta
  float mean_correction, root_correction, epsilon, decay;

  STEP_INLINE Moments advance(Moments old, float gradient) const {
    return {old.mean + mean_share * (gradient - old.mean),
            old.square + square_share * (gradient * gradient - old.square)};
  }

  STEP_INLINE float moved(float value, float gradient, Moments old, float rate) const {
    const Moments now = advance(old, gradient);
    return value -
           rate * (decay * value + mean_correction * now.mean / (sqrtf(now.square) * root_correction + epsilon));
  }
};

struct Lion {
  static constexpr bool has_mean = true, has_square = false;
  float step_share, mean_share;  ///< 1 - beta
  float decay;

  STEP_INLINE Moments advance(Moments old, float gradient) const {
    return {old.mean + mean_share * (gradient - old.mean)};
  }

  STEP_INLINE float moved(float value, float gradient, Moments old, float rate) const {
    const float direction = old.mean + step_share * (gradient - old.mean);
    return value - rate * (decay * value + (direction > 0 ? 1.0F : 0.0F) - (direction < 0 ? 1.0F : 0.0F));
  }
};

/// The rule whose "gradient" is the new value, in fp32: it only rounds.
struct Assign {
  static constexpr bool has_mean = false, has_square = false;
};

struct Block {
  const Entry& entry;
  int64_t index;  ///< within the tensor

  STEP_INLINE int count() const {
    const int64_t left = entry.elements - index * block_size;
    return left < block_size ? static_cast<int>(left) : block_size;
  }

  template <class T>
  STEP_INLINE T* part(void* tensor) const {
    return static_cast<T*>(tensor) + index * block_size;
  }

  /// Element i's dice are mixed(first_dice() + i).
  STEP_INLINE uint32_t first_dice() const {
    const auto place = static_cast<uint32_t>(entry.first_element / block_size + index);
    return mixed(mixed(place + static_cast<uint32_t>(entry.seed)) ^ static_cast<uint32_t>(entry.seed >> 32));
  }
};

template <class Rule>
struct Plain {
  Rule rule;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    T* values = block.part<T>(block.entry.value);
    const uint32_t dice = block.first_dice();
    if constexpr (Rule::has_mean) {
      const T* gradients = block.part<T>(block.entry.gradient);
      auto* means = block.part<float>(block.entry.means);
      float* squares = Rule::has_square ? block.part<float>(block.entry.squares) : nullptr;
      const float rate = block.entry.rate;
      const Rule own = rule;
      team.each(block.count(), [&](int i) {
        const float gradient = widened(gradients[i]);
        const Moments old{means[i], Rule::has_square ? squares[i] : 0};
        const Moments now = own.advance(old, gradient);
        store(values[i], own.moved(widened(values[i]), gradient, old, rate), mixed(dice + i));
        means[i] = now.mean;
        if constexpr (Rule::has_square) squares[i] = now.square;
      });
    } else {
      const auto* exact = block.part<float>(block.entry.gradient);
      team.each(block.count(), [&](int i) { store(values[i], exact[i], mixed(dice + i)); });
    }
  }
};

/// Each moment is a byte on a curve that is finer near zero: a mean is scale * code * |code|, and a square is
/// scale * code^4. A square that is not zero never gets the code 0, which could make a step of any size.
template <class Rule>
struct EightBit {
  Rule rule;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    const Entry& entry = block.entry;
    T* values = block.part<T>(entry.value);
    const T* gradients = block.part<T>(entry.gradient);
    auto* means = block.part<int8_t>(entry.means);
    uint8_t* squares = Rule::has_square ? block.part<uint8_t>(entry.squares) : nullptr;
    const Moments scale{entry.mean_scales[block.index], Rule::has_square ? entry.square_scales[block.index] : 0};
    const float rate = entry.rate;
    const Rule own = rule;
    const auto stored = [&](int i) {
      const float mean = static_cast<float>(means[i]) * (1.0F / 127);
      const float root = Rule::has_square ? static_cast<float>(squares[i]) * (1.0F / 255) : 0;
      return Moments{scale.mean * mean * fabsf(mean), scale.square * (root * root) * (root * root)};
    };

    const Moments top = team.largest(block.count(), [&](int i) {
      const Moments now = own.advance(stored(i), widened(gradients[i]));
      return Moments{fabsf(now.mean), now.square};
    });
    const Moments inverse{top.mean > 1e-37F ? 1 / top.mean : 0, top.square > 1e-37F ? 1 / top.square : 0};
    const uint32_t first_dice = block.first_dice();
    team.each(block.count(), [&](int i) {
      const uint32_t dice = mixed(first_dice + i);
      const float gradient = widened(gradients[i]);
      const Moments old = stored(i);
      const Moments now = own.advance(old, gradient);
      store(values[i], own.moved(widened(values[i]), gradient, old, rate), dice);
      const int mean = code_of(127 * sqrtf(fabsf(now.mean) * inverse.mean), 127, dice >> 16);
      means[i] = static_cast<int8_t>(now.mean < 0 ? -mean : mean);
      if constexpr (Rule::has_square) {
        const int square = code_of(255 * sqrtf(sqrtf(now.square * inverse.square)), 255, dice >> 24);
        squares[i] = static_cast<uint8_t>(square > 1 ? square : 1);
      }
    });
    team.once([&] {
      entry.mean_scales[block.index] = top.mean;
      if constexpr (Rule::has_square) entry.square_scales[block.index] = top.square;
    });
  }
};

using StepKernel = std::variant<Plain<AdamW>, EightBit<AdamW>, Plain<Lion>, EightBit<Lion>, Plain<Assign>>;

/// The tensors of a pass, none of them empty.
struct Pass {
  const Entry* entries;
  int64_t count, blocks;

  template <class Kernel, class Team>
  STEP_INLINE void run(const Kernel& kernel, int64_t block, const Team& team) const {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (entries[middle].first_block <= block ? low : high) = middle;
    }
    const Block own{entries[low], block - entries[low].first_block};
    own.entry.bf16 ? kernel.template run<uint16_t>(own, team) : kernel.template run<float>(own, team);
  }
};

void launch_cpu(const StepKernel& kernel, const Pass& pass);

/// The entries are on the device. It queues the kernel on a cudaStream_t, and throws if the launch is refused.
void launch_cuda(const StepKernel& kernel, const Pass& pass, int device, void* stream);

}  // namespace optimizers
