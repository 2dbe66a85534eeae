#pragma once

#include <deque>
#include <optional>

#include "util/json.h"

/// Another trainer's settings, and what becomes of each.
namespace gesso::import {

/// A key that meets several keeps the last of them in this order.
enum class Fate : uint8_t { open, not_needed, carried, unsupported };

struct SourceKey {
  std::string scope, name;  ///< such as "datasets.0." and "resolution"
  Json value;
  bool stated = true;  ///< or else it is the trainer's default
  Fate fate = Fate::open;
  std::vector<std::string> targets;  ///< Gesso's keys
  std::string remark;

  std::string label() const { return scope + name; }
};

/// One key's value. People write numbers and flags as text too, and "" or "None" for no value. A value that cannot be
/// read as asked is an `Error`.
class Setting {
 public:
  explicit Setting(SourceKey& key) : key_(&key) {}

  SourceKey& key() const { return *key_; }
  bool stated() const { return key_->stated && has_value(); }
  bool has_value() const;
  /// Whether it has a value other than false, 0, "no" and the like.
  bool is_on() const;

  bool flag() const;
  double number() const;
  int64_t integer() const;
  /// From a list, or from text such as "(0.9, 0.99)" or "1024x768".
  std::vector<double> numbers() const;
  std::string text() const;
  /// In lower case.
  std::string word() const;

  void not_needed(const std::string& why) const { settle(Fate::not_needed, why); }
  void unsupported(const std::string& difference) const { settle(Fate::unsupported, difference); }
  void settle(Fate fate, const std::string& remark) const;
  [[noreturn]] void reject(const std::string& expected) const;

 private:
  SourceKey* key_;
};

/// Owns every key of an import.
using SourceKeys = std::deque<SourceKey>;

/// Tables of keys, of which the innermost that has a value wins.
class Keys {
 public:
  explicit Keys(SourceKeys& all) : all_(&all) {}

  /// With one more table inside.
  Keys with(const std::string& scope, const Json& table) const { return extended(scope, table, true); }
  Keys with_defaults(const std::string& scope, const Json& table) const { return extended(scope, table, false); }

  /// With the keys of `other` that match inside.
  Keys with_keys_of(const Keys& other, const std::string& patterns) const;

  /// `name` may list several spellings, with spaces between.
  Setting operator[](const std::string& name) const;

  /// Those of the innermost table.
  std::vector<Setting> own() const;
  /// Marks the keys that match any of these patterns as not needed, in the innermost table or in all.
  void dismiss_own(const std::string& patterns, const std::string& why) const;
  void dismiss(const std::string& patterns, const std::string& why) const;

 private:
  Keys extended(const std::string& scope, const Json& table, bool stated) const;

  SourceKeys* all_;
  std::vector<std::vector<SourceKey*>> tables_;
};

/// Whether any of the shell patterns, which have spaces between, matches.
bool matches(const std::string& patterns, const std::string& name);

/// Inner tables become dotted keys. Lists stay whole.
Json dotted(const Json& table);

}  // namespace gesso::import
