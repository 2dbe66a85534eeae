// An optimizer and its options, by a trainer's rules.

#include "import/import.h"
#include "plugins/catalog.h"
#include "util/text.h"

namespace gesso::import {
namespace {

/// `spellings` are the trainer's keys for the option, one for each of its numbers.
void copy_option(Import& out, const Option& option, const Keys& given, const std::vector<std::string>& spellings) {
  const std::string key = "optimizer." + option.name;
  const auto* usual = std::get_if<std::vector<double>>(&option.fallback);
  if (usual == nullptr) return out.copy(key, given[spellings.size() == 1 ? spellings[0] : option.name], &option);
  if (spellings.empty() || (given[option.name].stated() && option.name != spellings[0]))
    return out.copy(key, given[option.name], &option);
  std::vector<double> numbers = *usual;
  for (size_t i = 0; i < std::min(numbers.size(), spellings.size()); ++i) {
    const Setting part = given[spellings[i]];
    if (part.has_value()) numbers[i] = part.number();
    Import::credit(key, part);
  }
  out.set(key, numbers, given[spellings[0]]);
}

void settle_other_options(Import& out, const Json& rule, const Keys& given) {
  for (const Setting& option : given.own()) {
    const std::string& name = option.key().name;
    if (option.key().stated && !option.has_value() && rule.value("none", Json()).contains(name))
      out.set("optimizer." + name, rule["none"][name], option);
  }
  for (const std::string& name : split(rule.value("always_on", ""), " ")) {
    const Setting option = given[name];
    !option.has_value() || option.flag() ? option.not_needed("Gesso always has it on")
                                         : option.unsupported("Gesso always has it on");
  }
  given.dismiss(rule.value("ignores", ""), "Gesso keeps this optimizer's state in fp32, and steps after backward");
}

}  // namespace

void Import::set_optimizer(const Setting& name, const Setting& rate,
                           const std::function<Keys(const Keys&)>& arguments) {
  const Json& known = rules_["optimizers"];
  const Json rule = *std::ranges::find_if(known, [&](const Json& one) { return matches(one["for"], name.word()); });
  set("optimizer.name", rule["name"], name);
  if (rule.contains("differs")) name.unsupported(rule["differs"]);
  const Keys given = arguments(Keys(keys_).with_defaults("", rule.value("defaults", Json())));
  for (const Option& option : catalog_.get(kind::optimizer, rule["name"]).options())
    copy_option(*this, option, given, split(rules_["pairs"].value(option.name, ""), " "));
  settle_other_options(*this, rule, given);
  if (value("optimizer.warmup_init") == true) set("optimizer.relative_step", true, given["warmup_init"]);
  if (value("optimizer.relative_step") == true)
    return rate.not_needed("with relative_step the optimizer sets its own rate");
  copy("optimizer.lr", rate);
  if (!rule.contains("adam_rate") || !rate.is_on()) return;
  if (const Setting second = given[rule["adam_rate"]]; second.has_value())
    set("optimizer.adam_lr_ratio", second.number() / rate.number(), second, "as a multiple of optimizer.lr");
}

}  // namespace gesso::import
