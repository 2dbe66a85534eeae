#include "report/pace.h"

#include <gesso/error.h>

#include <cmath>

#include "util/text.h"

namespace gesso {

std::optional<std::string> Pace::add(double seconds, double share) {
  constexpr double worth_a_warning = 0.5;  // seconds
  constexpr int spell = 3;
  const double whole = seconds / share;
  const bool slowed = usual_ && whole > 3 * *usual_;
  const bool slow = seconds > worth_a_warning && (slowed || (predicted_ && whole > 5 * *predicted_));
  if (!slowed) usual_ = whole < usual_.value_or(INFINITY) / 2 ? whole : std::lerp(*usual_, whole, 0.1);
  slow_in_a_row_ = slow ? slow_in_a_row_ + 1 : 0;
  if (slow_in_a_row_ != spell) return std::nullopt;
  return concat("A step takes ", with_digits(seconds, 3), " s, but ",
                slowed ? "it used to take " : "this device's speed predicts ",
                with_digits(share * (slowed ? *usual_ : *predicted_), 3),
                " s. The likely causes are another program on the device, heat, a host that is swapping, or a slow "
                "disk under the cache or the model.");
}

}  // namespace gesso
