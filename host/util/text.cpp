#include "util/text.h"

#include <boost/algorithm/string/join.hpp>
#include <gesso/error.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>

namespace gesso {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == to[j - 1] ? 0 : 1)});
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row.back();
}

}  // namespace

std::string join(const std::vector<std::string>& items, std::string_view separator) {
  return boost::algorithm::join(items, separator);
}

std::string join_some(std::vector<std::string> items, size_t most, std::string_view separator) {
  if (const size_t count = items.size(); count > most) {
    items.resize(most);
    items.push_back(concat("and ", count - most, " more"));
  }
  return join(items, separator);
}

std::string counted(int64_t count, std::string_view noun) { return concat(count, " ", noun, count == 1 ? "" : "s"); }

std::string with_digits(double value, int significant) { return concat(std::setprecision(significant), value); }

std::string format_bytes(int64_t bytes) {
  auto value = static_cast<double>(bytes);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    value /= 1024;
    if (value < 1024 || unit[0] == 'G') return concat(std::fixed, std::setprecision(1), value, " ", unit);
  }
  return {};
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return concat(whole, "s");
  if (whole < 3600) return concat(whole / 60, "m", std::setfill('0'), std::setw(2), whole % 60, "s");
  return concat(whole / 3600, "h", std::setfill('0'), std::setw(2), whole / 60 % 60, "m");
}

std::optional<std::string> nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string lower = ascii_lowercase(std::string(word));
  const auto distance = [&](const std::string& candidate) { return edit_distance(lower, candidate); };
  const auto best = std::ranges::min_element(candidates, {}, distance);
  if (best == candidates.end() || distance(*best) > std::max<size_t>(2, word.size() / 2)) return std::nullopt;
  return *best;
}

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find_first_of(separators, start), text.size());
    if (const std::string_view part = trim(text.substr(start, end - start)); !part.empty()) parts.emplace_back(part);
  }
  return parts;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view blank = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(blank)));
  return text.substr(0, text.find_last_not_of(blank) + 1);
}

std::string ascii_lowercase(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return text;
}

}  // namespace gesso
