#include "config/quantities.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "util/text.h"

namespace gesso {
namespace {

/// A positive number up to `most`, and the rest of the text in lower case.
template <class T>
std::optional<std::pair<T, std::string>> number_and_unit(std::string_view text, T most) {
  text = trim(text);
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !(number > 0 && number <= most)) return std::nullopt;
  return std::pair(number, ascii_lowercase(std::string(trim(text.substr(end - text.data())))));
}

}  // namespace

int64_t Interval::next(int64_t step, int64_t per_epoch) const {
  int64_t first = std::numeric_limits<int64_t>::max();
  for (const int64_t length : {steps, epochs * per_epoch}) {
    if (length > 0) first = std::min(first, (step / length + 1) * length);
  }
  return first;
}

int64_t Interval::times(int64_t last, int64_t per_epoch) const {
  const int64_t other = epochs * per_epoch;
  if (steps == 0 || other == 0) return last / std::max<int64_t>({steps, other, 1});
  return last / steps + last / other - last / other / (steps / std::gcd(steps, other));
}

std::optional<Interval> parse_interval(const std::string& text) {
  const std::vector<std::string> parts = split(text, ",");
  Interval interval;
  for (const std::string& part : parts) {
    const auto parsed = number_and_unit<int64_t>(part, 1'000'000'000);
    if (!parsed) return std::nullopt;
    auto [count, unit] = *parsed;
    if (unit.size() > 1 && unit.ends_with('s')) unit.pop_back();
    // Only a lone number may lack its unit, so that "1,000 epochs" is not read as two.
    if (unit.empty() ? parts.size() > 1 : unit != "epoch" && unit != "step" && unit != "update") return std::nullopt;
    if (std::exchange(unit == "epoch" ? interval.epochs : interval.steps, count) != 0) return std::nullopt;
  }
  return parts.empty() ? std::nullopt : std::optional(interval);
}

std::optional<int64_t> parse_bytes(const std::string& text) {
  static const std::map<std::string, double> units{{"b", 1},        {"kib", 0x1p10}, {"mib", 0x1p20},
                                                   {"gib", 0x1p30}, {"tib", 0x1p40}, {"kb", 1e3},
                                                   {"mb", 1e6},     {"gb", 1e9},     {"tb", 1e12}};
  const auto parsed = number_and_unit(text, 1e15);
  if (!parsed || !units.contains(parsed->second) || parsed->first * units.at(parsed->second) > 1e18)
    return std::nullopt;
  return std::llround(parsed->first * units.at(parsed->second));
}

std::optional<Size> parse_size(const std::string& text) {
  constexpr int64_t longest_side = 16384;
  const auto width = number_and_unit(text, longest_side);
  if (!width) return std::nullopt;
  if (width->second.empty()) return Size{.width = width->first, .height = width->first};
  if (!width->second.starts_with('x')) return std::nullopt;
  const auto height = number_and_unit(std::string_view(width->second).substr(1), longest_side);
  if (!height || !height->second.empty()) return std::nullopt;
  return Size{.width = width->first, .height = height->first};
}

}  // namespace gesso
