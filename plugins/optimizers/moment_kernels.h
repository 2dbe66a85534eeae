#pragma once

#include "step_blocks.h"

/// AdamW and Lion. 8-bit moments come with a scale for each block.
namespace optimizers {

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

template <class Rule>
struct Plain {
  static constexpr StateNames state_names{"mean", "square"};
  Rule rule;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    T* values = block.part<T>(block.entry.value);
    const uint32_t dice = block.first_dice();
    if constexpr (Rule::has_mean) {
      auto* means = block.state<float>(0);
      auto* squares = block.state<float>(1);
      const float rate = block.entry.rate;
      const Rule own = rule;
      team.each(block.count(), [&](int i) {
        const float gradient = block.gradient<T>(i);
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
  static constexpr StateNames state_names{"mean", "square", "mean.scale", "square.scale"};
  Rule rule;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    const Entry& entry = block.entry;
    T* values = block.part<T>(entry.value);
    auto* means = block.state<int8_t>(0);
    auto* squares = block.state<uint8_t>(1);
    auto* mean_scales = static_cast<float*>(entry.states[2]);
    auto* square_scales = static_cast<float*>(entry.states[3]);
    const Moments scale{mean_scales[block.index], Rule::has_square ? square_scales[block.index] : 0};
    const float rate = entry.rate;
    const Rule own = rule;
    const auto stored = [&](int i) {
      const float mean = static_cast<float>(means[i]) * (1.0F / 127);
      const float root = Rule::has_square ? static_cast<float>(squares[i]) * (1.0F / 255) : 0;
      return Moments{scale.mean * mean * fabsf(mean), scale.square * (root * root) * (root * root)};
    };

    const Moments top = team.largest(block.count(), [&](int i) {
      const Moments now = own.advance(stored(i), block.gradient<T>(i));
      return Moments{fabsf(now.mean), now.square};
    });
    const Moments inverse{top.mean > 1e-37F ? 1 / top.mean : 0, top.square > 1e-37F ? 1 / top.square : 0};
    const uint32_t first_dice = block.first_dice();
    team.each(block.count(), [&](int i) {
      const uint32_t dice = mixed(first_dice + i);
      const float gradient = block.gradient<T>(i);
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
      mean_scales[block.index] = top.mean;
      if constexpr (Rule::has_square) square_scales[block.index] = top.square;
    });
  }
};

}  // namespace optimizers
