#pragma once

#include <optional>
#include <string>

namespace gesso {

/// Notices updates that are several times slower than they were, or than the device's rate predicts.
class Pace {
 public:
  /// `predicted` is the seconds of an update that has all its images.
  explicit Pace(std::optional<double> predicted) : predicted_(predicted) {}

  /// `share` is the update's pixels over those of the update that was predicted. Gives a warning once for each spell.
  std::optional<std::string> add(double seconds, double share);

 private:
  std::optional<double> predicted_, usual_;
  int slow_in_a_row_ = 0;
};

}  // namespace gesso
