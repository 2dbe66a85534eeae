#pragma once

#include <optional>
#include <string>

#include "util/size.h"

/// Values that are written with a unit. Each parser gives nothing for text that is not one.
namespace gesso {

struct Interval {
  int64_t count = 1;
  bool in_epochs = false;

  int64_t updates(int64_t per_epoch) const { return in_epochs ? count * per_epoch : count; }
};

/// "250", "250 steps", "250 updates", "1 epoch", "2 epochs".
std::optional<Interval> parse_interval(const std::string& text);

/// "12GiB", "7.5 GB", "512MiB". GB and MB are powers of ten.
std::optional<int64_t> parse_bytes(const std::string& text);

/// "1024x768", or "1024" for a square.
std::optional<Size> parse_size(const std::string& text);

}  // namespace gesso
