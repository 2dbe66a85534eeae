#pragma once

#include <gesso/error.h>

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace gesso {

/// A setting's value. `std::monostate` means that it is not set.
using Value =
    std::variant<std::monostate, bool, int64_t, double, std::string, std::vector<double>, std::vector<std::string>>;

enum class OptionType : uint8_t {
  boolean,
  integer,
  number,
  text,
  path,      ///< text, made absolute from the config file's folder
  numbers,   ///< a list as long as the default; the range holds for each entry
  texts,     ///< a list of any length
  interval,  ///< a number of steps, or text such as "2 epochs", checked and given as it was written
  bytes,     ///< text such as "12GiB", likewise
  size,      ///< text such as "1024x768", likewise
  paths,     ///< a list of any length, each as for `path`; since SDK 1.1
};

/// Declares one key of a config table. The host checks the user's value against it.
struct Option {
  std::string name;
  OptionType type = OptionType::text;
  Value fallback;  ///< of the type: 1.0 for a number, and 1 for an integer
  std::string help;
  double min = -std::numeric_limits<double>::infinity();
  double max = std::numeric_limits<double>::infinity();
  /// For text, the only values allowed. For other types, words such as "auto" that are allowed as well.
  std::vector<std::string> words;
};

/// The checked values of a table, defaults included. What its functions return lives as long as it does.
class Options {
 public:
  void set(const std::string& name, Value value) { values_[name] = std::move(value); }

  /// The value, or null when it is not set or is of another type (a word in place of a number).
  template <class T>
  const T* find(const std::string& name) const {
    const auto entry = values_.find(name);
    return entry == values_.end() ? nullptr : std::get_if<T>(&entry->second);
  }

  /// For an option that has a default and no words.
  template <class T>
  const T& get(const std::string& name) const {
    const T* value = find<T>(name);
    if (value == nullptr) fail("The option '", name, "' was read as a type that it does not have.");
    return *value;
  }

  const std::map<std::string, Value>& values() const { return values_; }

 private:
  std::map<std::string, Value> values_;
};

}  // namespace gesso
