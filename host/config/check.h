#pragma once

#include <gesso/options.h>

#include "config/document.h"

/// Checks what a document says against declared options.
namespace gesso {

/// One table of a document.
struct Table {
  const Document& document;
  std::string key;
  Json values;

  /// Throws an `Error` that starts with where `name` was written.
  template <class... Parts>
  [[noreturn]] void reject(const std::string& name, const Parts&... parts) const {
    fail(document.origin(path(name)), ": ", parts...);
  }

  std::string path(const std::string& name) const { return key.empty() ? name : key + "." + name; }

  /// The table under `name`, which is empty if there is none.
  Table child(const std::string& name) const;

  /// Those of the list [[name]].
  std::vector<Table> children(const std::string& name) const;

  /// Refuses any key that is not among `known`, and suggests the nearest.
  void allow_only(const std::vector<std::string>& known) const;

  /// The checked value of one key, or its default.
  Value value(const Option& option) const;

  /// The checked values of all keys, with the defaults.
  Options check(const std::vector<Option>& options) const;

  /// Refuses two keys that are both set.
  void allow_one_of(const std::string& first, const std::string& second) const;
};

/// Whether a whole number of one of the host's tables may also be a list of them, for which the SDK has no type. Such a
/// list is checked into a rising one, or into its only number.
bool takes_list(const std::string& table, const Option& option);
inline constexpr size_t longest_list = 32;

/// What an option accepts, such as "a whole number from 1 to 4096, or auto".
std::string describe(const Option& option, const std::string& table = "");

Json to_json(const Value& value);

/// The values that are set, with those of `order` first.
Json settings_of(const Options& options, const std::vector<Option>& order);

/// The value, unless it is unset or "auto".
template <class T>
std::optional<T> given(const Options& options, const std::string& name) {
  const T* value = options.find<T>(name);
  if (value == nullptr || Value(*value) == Value("auto")) return std::nullopt;
  return *value;
}

/// Empty if it is unset.
std::vector<fs::path> given_paths(const Options& options, const std::string& name);

}  // namespace gesso
