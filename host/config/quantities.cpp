#include "config/quantities.h"

#include <charconv>
#include <cmath>
#include <map>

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

std::optional<Interval> parse_interval(const std::string& text) {
  const auto parsed = number_and_unit<int64_t>(text, 1'000'000'000);
  if (!parsed) return std::nullopt;
  auto [count, unit] = *parsed;
  if (unit.size() > 1 && unit.ends_with('s')) unit.pop_back();
  if (!unit.empty() && unit != "epoch" && unit != "step" && unit != "update") return std::nullopt;
  return Interval{.count = count, .in_epochs = unit == "epoch"};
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
