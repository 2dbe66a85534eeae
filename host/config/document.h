#pragma once

#include <map>
#include <optional>

#include "files/paths.h"
#include "util/json.h"

namespace gesso {

/// A config as it was written, with the command line's changes, before anything is checked.
/// Keys are dotted paths, with numbers for the entries of lists: "data.0.path".
class Document {
 public:
  /// An empty one, whose paths start at the working folder.
  Document() = default;
  explicit Document(const fs::path& file);
  /// `text` in place of the file's contents. The file need not exist.
  Document(const fs::path& file, const std::string& text);

  /// `text` is a TOML value, or else plain text. `origin` is how the user asked for it, such as "--set".
  void set(const std::string& key, const std::string& text, const std::string& origin);
  /// Returns whether it was set.
  bool unset(const std::string& key);

  const Json& root() const { return root_; }
  const fs::path& folder() const { return folder_; }

  /// Where a key, or the nearest table around it, was written, such as "gesso.toml:14".
  std::string origin(std::string key) const;

  bool from_command_line(const std::string& key) const { return origin(key).starts_with("--"); }

  /// A value from the command line as it was typed, for when 2024 is meant as a name.
  std::optional<std::string> typed(const std::string& key) const;

 private:
  Json root_ = Json::object();
  fs::path folder_ = fs::current_path();
  std::map<std::string, std::string> origins_{{"", "command line"}};
  std::map<std::string, std::string> typed_;
};

/// Any TOML text, within the limits of a config. An `Error` starts with `name` and the line.
Json parse_toml(const std::string& text, const std::string& name);

/// A value on one line, but for a list of tables.
std::string toml_value(const Json& value);

/// Settings as TOML. `settings` holds values, tables and lists of tables.
std::string to_toml(const Json& settings);

}  // namespace gesso
