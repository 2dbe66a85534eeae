#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "util/size.h"

namespace gesso {

/// One use of an image. All that is random about it is a function of the seed and `position`.
struct Draw {
  size_t image = 0;
  int64_t position = 0;  ///< how many draws the run makes before it
  /// Set for validation, where it takes the place of the random timestep.
  std::optional<double> quantile;

  bool operator==(const Draw&) const = default;
};

using Draws = std::vector<Draw>;

/// The one clock: which images each step holds. It knows the size of a step, and nothing of how that is cut
/// into micro-batches or ranks.
class Order {
 public:
  struct Entry {
    Size bucket;
    int64_t repeats = 1;
    /// An epoch has as many such samples as others. They take turns, across epochs.
    bool regularizes = false;
    std::vector<Size> inputs;  ///< the sizes of its input images, which divide a bucket

    auto shapes() const { return std::tie(bucket, inputs); }
  };

  Order(std::vector<Entry> images, int64_t global_batch, int64_t seed);

  int64_t samples() const { return samples_; }
  int64_t steps_per_epoch() const { return (samples_ + global_batch_ - 1) / global_batch_; }

  /// Steps and epochs count from 1.
  int64_t epoch(int64_t step) const { return (step - 1) / steps_per_epoch() + 1; }
  Draws draws_of(int64_t step) const;

  /// Cuts a step into micro-batches of one bucket and at most `batch_size` images.
  std::vector<Draws> micro_batches(const Draws& draws, int64_t batch_size) const;

 private:
  std::vector<size_t> members_of(int64_t epoch) const;
  std::vector<size_t> shuffled(int64_t epoch) const;

  std::vector<Entry> images_;
  int64_t global_batch_, seed_;
  std::vector<size_t> subjects_, regularizers_;  ///< with their repeats
  int64_t samples_ = 0;
  mutable int64_t known_epoch_ = 0;
  mutable std::vector<size_t> known_order_;
};

}  // namespace gesso
