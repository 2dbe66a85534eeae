#include "cli/combinations.h"

#include <gesso/error.h>

#include <algorithm>
#include <set>

#include "config/document.h"
#include "files/digest.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr size_t most_combinations = 256;
constexpr size_t longest_value = 40, longest_name = 200, digest_length = 8;

/// Where the text that opens at `start` closes, or npos. Only "double quotes" have escapes.
size_t end_of_quote(std::string_view text, size_t start) {
  for (size_t i = start + 1; i < text.size(); ++i) {
    if (text[i] == text[start]) return i;
    if (text[i] == '\\' && text[start] == '"') ++i;
  }
  return std::string_view::npos;
}

/// The length of the first value, or npos if it is never closed. Only a value that starts with a quote or a bracket can
/// hold a comma, so an apostrophe in plain text is just that.
size_t first_value_length(std::string_view text) {
  size_t i = std::min(text.find_first_not_of(" \t"), text.size());
  if (text.find_first_of("\"'[{") != i) return std::min(text.find(','), text.size());
  for (int depth = 0; i < text.size(); ++i) {
    if (text[i] == '"' || text[i] == '\'') i = end_of_quote(text, i);
    if (i == std::string_view::npos) break;
    if (text[i] == '[' || text[i] == '{') ++depth;
    if (text[i] == ']' || text[i] == '}') --depth;
    if (depth == 0) return std::min(text.find(',', i), text.size());
  }
  return std::string_view::npos;
}

std::vector<std::string> values_in(std::string_view text, const std::string& key) {
  std::vector<std::string> values;
  for (;;) {
    const size_t length = first_value_length(text);
    if (length == std::string_view::npos)
      fail("--vary ", key, " has a quote or a bracket that is never closed: ", text.substr(0, 80), ". Close it.");
    if (values.emplace_back(trim(text.substr(0, length))).empty())
      fail("--vary ", key, " has an empty value. Remove the spare comma, or write an empty text as \"\".");
    if (length == text.size()) return values;
    text.remove_prefix(length + 1);
  }
}

/// With a digest of what had to be left out, so that different texts stay different.
std::string shortened(const std::string& shown, const std::string& whole, size_t most) {
  if (shown == whole && shown.size() <= most) return shown;
  return concat(shown.substr(0, most - digest_length - 1), "-", digest(whole).substr(0, digest_length));
}

/// Letters that every file system and shell takes as they are.
std::string safe_name(const std::string& text, size_t most) {
  std::string shown;
  for (const char letter : text) {
    const bool is_plain = (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
                          (letter >= '0' && letter <= '9') ||
                          std::string_view("._+-").find(letter) != std::string::npos;
    if (is_plain || (!shown.empty() && !shown.ends_with('_'))) shown += is_plain ? letter : '_';
  }
  if (shown != text && shown.ends_with('_')) shown.pop_back();
  return shortened(shown, text, most);
}

/// The same for 1e-4 and 0.0001, and for 1 and 1.0.
std::string label_of(const std::string& text) {
  Document parsed;
  parsed.set("value", text, "--vary");
  const Json& value = parsed.root()["value"];
  std::string plain = value.is_string() ? value.get<std::string>() : to_text(value);
  if (value.is_number() && plain.ends_with(".0")) plain.resize(plain.size() - 2);
  return safe_name(plain, longest_value);
}

struct Axis {
  std::string key;
  std::vector<std::string> values;
};

std::vector<Axis> axes_of(const std::vector<std::string>& varied) {
  std::vector<Axis> axes;
  size_t count = 1;
  for (const std::string& text : varied) {
    const size_t equals = text.find('=');
    const std::string key(trim(std::string_view(text).substr(0, equals)));
    if (equals == std::string::npos || key.empty())
      fail("--vary ", text, " should have a setting and its values, as in --vary adapter.rank=8,16.");
    if (std::ranges::count(axes, key, &Axis::key) > 0)
      fail("--vary names ", key, " twice. Give all of its values at once, as in --vary ", key, "=A,B.");
    axes.push_back({.key = key, .values = values_in(std::string_view(text).substr(equals + 1), key)});
    count *= axes.back().values.size();
    if (count > most_combinations) {
      fail("--vary gives ", count, " combinations", &text == &varied.back() ? "" : " or more", ", but a sweep has ",
           most_combinations, " at the most. Vary fewer values.");
    }
  }
  return axes;
}

}  // namespace

std::vector<Combination> combinations_of(const std::vector<std::string>& varied) {
  struct Partial {
    Combination combination;
    std::set<std::string> parts;  ///< of its name
  };
  std::vector<Partial> all(1);
  for (const auto& [key, values] : axes_of(varied)) {
    std::vector<std::string> parts;
    for (const std::string& value : values) {
      const std::string part = concat(safe_name(key, longest_name), "=", label_of(value));
      if (std::ranges::count(parts, part) > 0) fail("--vary ", key, " has the value ", value, " twice. Remove one.");
      parts.push_back(part);
    }
    std::vector<Partial> longer;
    for (const Partial& start : all) {
      for (size_t i = 0; i < values.size(); ++i) {
        longer.emplace_back(start).combination.settings.emplace_back(key, values[i]);
        longer.back().parts.insert(parts[i]);
      }
    }
    all = std::move(longer);
  }
  std::vector<Combination> combinations;
  combinations.reserve(all.size());
  for (auto& [combination, parts] : all) {
    const std::string name = join({parts.begin(), parts.end()}, ",");
    combination.name = shortened(name, name, longest_name);
    combinations.push_back(std::move(combination));
  }
  return combinations;
}

}  // namespace gesso
