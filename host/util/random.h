#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <utility>
#include <vector>

namespace gesso {

/// What a sequence of random numbers is for. The values are part of every run's results, so they never change.
enum class Purpose : uint8_t {
  order = 1,
  latent = 2,
  noise = 3,
  timestep = 4,
  adapter = 5,
  rounding = 6,
  regularization = 7,
  caption = 8,
  framing = 9,
  wording = 10,
  objective = 11,
  inpainting_mask = 12,
  input_dropout = 13,
  partner_latent = 14,
  side_network = 15,
  tokens = 16
};

/// SplitMix64, as a pure function of the seed, a purpose and a position. The standard library's distributions and
/// shuffle may differ between versions, so they are not used.
class Random {
 public:
  Random(int64_t seed, Purpose purpose, int64_t position) : state_(seed) {
    state_ = next() ^ static_cast<uint64_t>(purpose);
    state_ = next() ^ static_cast<uint64_t>(position);
    state_ = next();
  }

  uint64_t next() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  /// Strictly between 0 and 1.
  double uniform() { return (static_cast<double>(next() >> 12) + 0.5) * 0x1p-52; }

  double normal() {
    const double radius = std::sqrt(-2 * std::log(uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

  template <class T>
  void shuffle(std::vector<T>& items) {
    for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[next() % i]);
  }

 private:
  uint64_t state_;
};

}  // namespace gesso
