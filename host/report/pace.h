#pragma once

#include <optional>
#include <string>

namespace gesso {

/// Notices steps that are several times slower than they were, or than the device's rate predicts.
class Pace {
 public:
  /// `predicted` is the seconds of a step that has all its images.
  explicit Pace(std::optional<double> predicted) : predicted_(predicted) {}

  /// `share` is the step's pixels over those of the step that was predicted. Gives a warning once for each spell.
  std::optional<std::string> add(double seconds, double share);

 private:
  std::optional<double> predicted_, usual_;
  int slow_in_a_row_ = 0;
};

}  // namespace gesso
