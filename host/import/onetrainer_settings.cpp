#include "import/onetrainer.h"

namespace gesso::import::onetrainer {

Settings::Settings(const Keys& defaults, const std::string& scope, const Json& migrated)
    : defaults_(defaults.with_defaults("", migrated["implied"])) {
  constexpr std::string_view optimizer = "optimizer.";
  std::multimap<std::string, std::string> names_of;
  Json values = migrated["values"];
  for (const auto& [name, entry] : migrated["names"].items()) {
    const std::string written = entry;
    if (!scope.empty() || !name.starts_with(optimizer) || name == "optimizer.optimizer") {
      names_of.emplace(written, name);
      continue;
    }
    const std::string option = name.substr(optimizer.size());
    options_[written.substr(0, written.size() - option.size())][option] = values[written];
  }
  for (const auto& [prefix, table] : options_) {
    for (const auto& option : table.items()) values.erase(prefix + option.key());
  }
  for (const Setting& setting : defaults.with(scope, values).own()) {
    const auto [first, end] = names_of.equal_range(setting.key().name);
    if (first == end) setting.not_needed("in a file of this version, another key takes its place");
    for (auto one = first; one != end; ++one) stated_.emplace(one->second, setting);
  }
}

Setting Settings::operator[](const std::string& name) const {
  const auto found = stated_.find(name);
  return found != stated_.end() && found->second.has_value() ? found->second : defaults_[name];
}

void Settings::dismiss(const std::string& patterns, const std::string& why) const {
  for (const auto& [name, setting] : stated_) {
    if (matches(patterns, name)) setting.not_needed(why);
  }
}

Keys Settings::with_options(Keys defaults) {
  for (const auto& [prefix, table] : options_) {
    defaults = defaults.with(prefix, table);
    for (const Setting& option : defaults.own()) stated_.emplace("optimizer." + option.key().name, option);
  }
  return defaults;
}

void Settings::settle_renamed(const Import& out) const {
  for (const auto& [name, setting] : stated_) {
    if (setting.key().fate != Fate::open || stated_.contains(setting.key().name)) continue;
    if (matches(out.model().value("ignores", ""), name))
      setting.not_needed("not used for " + out.model()["name"].get<std::string>());
    for (const auto& [why, patterns] : out.rules()["not_needed"].items()) {
      if (matches(patterns, name)) setting.not_needed(why);
    }
  }
}

}  // namespace gesso::import::onetrainer
