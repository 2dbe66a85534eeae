#include "import/source.h"

#include <fnmatch.h>

#include <charconv>
#include <cmath>

#include "util/text.h"

namespace gesso::import {
namespace {

std::optional<double> parse_number(std::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace

bool Setting::has_value() const {
  const Json& value = key_->value;
  return value.is_string() ? !text().empty() && text() != "None" && text() != "null" : !value.empty();
}

bool Setting::is_on() const {
  if (!has_value() || key_->value.is_structured()) return has_value();
  return !matches("false no none off never no_change", word()) && parse_number(text()) != 0.0;
}

bool Setting::flag() const {
  if (is_on() && !matches("true yes on 1 1.0", word())) reject("true or false");
  return is_on();
}

double Setting::number() const {
  if (!is_on()) return 0;
  const auto value = parse_number(text());
  if (!value || std::isnan(*value)) reject("a number, such as 0.0001 or 1e-4");
  return *value;
}

int64_t Setting::integer() const {
  const double value = number();
  if (key_->value.is_number_integer()) return key_->value;
  if (value != std::trunc(value) || std::fabs(value) > 1e15) reject("a whole number");
  return static_cast<int64_t>(value);
}

std::vector<double> Setting::numbers() const {
  std::vector<double> values;
  for (const std::string& part : split(key_->value.is_array() ? to_text(key_->value) : word(), "[](), x\"")) {
    const auto value = parse_number(part);
    if (!value || !std::isfinite(*value)) reject("numbers with commas between");
    values.push_back(*value);
  }
  if (values.empty()) reject("one or more numbers");
  return values;
}

std::string Setting::text() const {
  const Json& value = key_->value.is_array() && key_->value.size() == 1 ? key_->value[0] : key_->value;
  if (value.is_structured() && !value.empty()) reject("a single value");
  return value.is_string() ? std::string(trim(value.get<std::string>())) : (value.empty() ? "" : to_text(value));
}

std::string Setting::word() const { return ascii_lowercase(text()); }

void Setting::settle(Fate fate, const std::string& remark) const {
  if (fate < key_->fate || (fate == key_->fate && !key_->remark.empty())) return;
  key_->fate = fate;
  key_->remark = remark;
}

void Setting::reject(const std::string& expected) const {
  fail(key_->label(), " is ", to_text(key_->value).substr(0, 200), ", but should be ", expected, ".");
}

Keys Keys::extended(const std::string& scope, const Json& table, bool stated) const {
  if (!table.is_object() && !table.is_null()) fail(scope, "* should be a table of settings.");
  Keys inner = *this;
  inner.tables_.emplace_back();
  for (const auto& [name, value] : table.items()) {
    all_->push_back({.scope = scope, .name = name, .value = value, .stated = stated});
    inner.tables_.back().push_back(&all_->back());
  }
  return inner;
}

Keys Keys::with_keys_of(const Keys& other, const std::string& patterns) const {
  Keys inner = *this;
  for (std::vector<SourceKey*> table : other.tables_) {
    std::erase_if(table, [&](const SourceKey* key) { return !matches(patterns, key->name); });
    inner.tables_.push_back(std::move(table));
  }
  return inner;
}

Setting Keys::operator[](const std::string& name) const {
  const std::vector<std::string> spellings = split(name, " ");
  SourceKey* found = nullptr;
  for (size_t depth = tables_.size(); depth-- > 0;) {
    for (const std::string& spelling : spellings) {
      const auto key = std::ranges::find(tables_[depth], spelling, &SourceKey::name);
      if (key == tables_[depth].end() || !Setting(**key).has_value()) continue;
      if (found != nullptr) Setting(**key).not_needed(found->label() + " takes its place");
      if (found == nullptr) found = *key;
    }
  }
  return Setting(found != nullptr ? *found : all_->emplace_back(SourceKey{.name = spellings[0], .stated = false}));
}

std::vector<Setting> Keys::own() const {
  std::vector<Setting> settings;
  for (SourceKey* key : tables_.back()) settings.emplace_back(*key);
  return settings;
}

void Keys::dismiss_own(const std::string& patterns, const std::string& why) const {
  for (const Setting& setting : own()) {
    if (matches(patterns, setting.key().name)) setting.not_needed(why);
  }
}

void Keys::dismiss(const std::string& patterns, const std::string& why) const {
  for (Keys outer = *this; !outer.tables_.empty(); outer.tables_.pop_back()) outer.dismiss_own(patterns, why);
}

bool matches(const std::string& patterns, const std::string& name) {
  return std::ranges::any_of(split(patterns, " \n"), [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), FNM_CASEFOLD) == 0;
  });
}

Json dotted(const Json& table) {
  if (!table.is_object()) return table;
  Json flat = Json::object();
  for (const auto& [name, value] : table.items()) {
    if (!value.is_object() || value.empty()) {
      flat[name] = value;
      continue;
    }
    const Json inner = dotted(value);
    for (const auto& entry : inner.items()) flat[name + "." + entry.key()] = entry.value();
  }
  return flat;
}

}  // namespace gesso::import
