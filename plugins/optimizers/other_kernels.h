#pragma once

#include "step_blocks.h"

/// SGD, Prodigy, schedule-free AdamW and the EMA.
namespace optimizers {

struct SgdStep {
  static constexpr StateNames state_names{"momentum"};
  float momentum, decay;
  bool nesterov;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    T* values = block.part<T>(block.entry.value);
    auto* kept = block.state<float>(0);
    const uint32_t dice = block.first_dice();
    team.each(block.count(), [&](int i) {
      const float value = widened(values[i]);
      float direction = block.gradient<T>(i) + decay * value;
      if (kept != nullptr) {
        kept[i] = momentum * kept[i] + direction;
        direction = nesterov ? direction + momentum * kept[i] : kept[i];
      }
      store(values[i], value - block.entry.rate * direction, mixed(dice + i));
    });
  }
};

/// Prodigy's estimate of the distance, as the host and the device both work it out.
struct Estimate {
  double d, first_d, highest_d, kept_numerator, coefficient, most_growth;

  /// From this step's terms of the numerator and the denominator.
  constexpr STEP_ANYWHERE double highest(double numerator, double denominator) const {
    const double estimate = coefficient * (kept_numerator + numerator) / denominator;
    return estimate > highest_d ? estimate : highest_d;
  }

  constexpr STEP_ANYWHERE double next(double numerator, double denominator) const {
    const double top = highest(numerator, denominator);
    return d == first_d || top < d * most_growth ? top : d * most_growth;
  }
};

/// Moves Prodigy's averages on. Each block leaves its two terms of the estimate, as doubles.
struct ProdigyAverages {
  static constexpr StateNames state_names{"mean", "square", "sum", "start", "terms"};
  float beta1, beta2, beta3, mean_share, square_share;
  float gradient_decay;
  float growth;        ///< d / d0
  float d, step_size;  ///< the second at a rate of 1
  bool safeguard;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    const T* values = block.part<T>(block.entry.value);
    auto* means = block.state<float>(0);
    auto* squares = block.state<float>(1);
    auto* sums = block.state<float>(2);
    const auto* starts = block.state<float>(3);
    const float own_step = step_size * block.entry.rate;
    const float sum_share = growth * (safeguard ? d : own_step);
    const Moments terms = team.sums(block.count(), [&](int i) {
      const float gradient = block.gradient<T>(i) + gradient_decay * widened(values[i]);
      means[i] = beta1 * means[i] + mean_share * gradient;
      squares[i] = beta2 * squares[i] + square_share * gradient * gradient;
      sums[i] = beta3 * sums[i] + sum_share * gradient;
      return Moments{(starts[i] - widened(values[i])) * gradient, fabsf(sums[i])};
    });
    team.once([&] {
      double* own = static_cast<double*>(block.entry.states[4]) + 2 * block.index;
      own[0] = static_cast<double>(terms.mean) * growth * own_step;
      own[1] = terms.square;
    });
  }
};

/// "terms" are now the sums of those of all blocks. Without a denominator nothing moves.
struct ProdigyStep {
  static constexpr StateNames state_names{"mean", "square", "terms"};
  Estimate estimate;
  float step_size, epsilon, decay;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    const auto* terms = static_cast<const double*>(block.entry.states[2]);
    if (terms[1] == 0) return;
    const float least = static_cast<float>(estimate.next(terms[0], terms[1])) * epsilon;
    T* values = block.part<T>(block.entry.value);
    const auto* means = block.state<float>(0);
    const auto* squares = block.state<float>(1);
    const float own_step = step_size * block.entry.rate;
    const uint32_t dice = block.first_dice();
    team.each(block.count(), [&](int i) {
      const float value = widened(values[i]);
      store(values[i], value - own_step * (decay * value + means[i] / (sqrtf(squares[i]) + least)), mixed(dice + i));
    });
  }
};

/// For each tensor, as an entry of one element: this step's share of the schedule-free average.
struct AverageShares {
  static constexpr StateNames state_names{"highest_rate", "total_weight", "share"};
  double rate_power, step_weight;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    team.once([&] {
      double& highest = *block.state<double>(0);
      double& total = *block.state<double>(1);
      highest = fmax(highest, static_cast<double>(block.entry.rate));
      const double weight = pow(highest, rate_power) * step_weight;
      total += weight;
      *block.state<float>(2) = static_cast<float>(weight / fmax(total, 1e-300));
    });
  }
};

struct ScheduleFreeStep {
  static constexpr StateNames state_names{"fast", "square", "share"};
  float beta1, square_share, root_correction, epsilon, decay;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    T* values = block.part<T>(block.entry.value);
    auto* fast = block.state<float>(0);
    auto* squares = block.state<float>(1);
    const float share = *static_cast<const float*>(block.entry.states[2]);
    const float rate = block.entry.rate;
    const uint32_t dice = block.first_dice();
    team.each(block.count(), [&](int i) {
      const float gradient = block.gradient<T>(i);
      const float value = widened(values[i]);
      squares[i] += square_share * (gradient * gradient - squares[i]);
      const float direction = gradient / (sqrtf(squares[i]) * root_correction + epsilon) + decay * value;
      store(values[i], value + share * (fast[i] - value) + rate * (beta1 * (1 - share) - 1) * direction,
            mixed(dice + i));
      fast[i] -= rate * direction;
    });
  }
};

/// The EMA of the value, or of the point that lies `toward_fast` of the way from it to schedule-free's fast one.
struct MovingAverage {
  static constexpr StateNames state_names{"ema", "fast"};
  float share, toward_fast;

  template <class T, class Team>
  STEP_INLINE void run(const Block& block, const Team& team) const {
    const T* values = block.part<T>(block.entry.value);
    auto* averages = block.state<float>(0);
    const auto* fast = block.state<float>(1);
    team.each(block.count(), [&](int i) {
      const float value = widened(values[i]);
      const float used = fast != nullptr ? value + toward_fast * (fast[i] - value) : value;
      averages[i] = share == 1 ? used : averages[i] + share * (used - averages[i]);
    });
  }
};

}  // namespace optimizers
