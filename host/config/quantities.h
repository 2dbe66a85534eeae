#pragma once

#include <optional>
#include <string>

#include "util/size.h"

/// Values that are written with a unit. Each parser gives nothing for text that is not one.
namespace gesso {

/// Every so many steps, or epochs, or both. The one that is not used is 0.
struct Interval {
  int64_t steps = 0, epochs = 0;

  /// The first step after `step` that ends one.
  int64_t next(int64_t step, int64_t per_epoch) const;
  /// How many steps up to `last` end one.
  int64_t times(int64_t last, int64_t per_epoch) const;
};

/// "250", "250 steps", "250 updates", "1 epoch", "2 epochs", "250 steps, 1 epoch".
std::optional<Interval> parse_interval(const std::string& text);

/// "12GiB", "7.5 GB", "512MiB". GB and MB are powers of ten.
std::optional<int64_t> parse_bytes(const std::string& text);

/// "1024x768", or "1024" for a square.
std::optional<Size> parse_size(const std::string& text);

}  // namespace gesso
