#include <iostream>
#include <set>

#include "config/check.h"
#include "conformance/checks.h"

namespace gesso::conformance {
namespace {

void require_sound_options(const Component& component, const std::string& table) {
  if (component.summary().empty()) fail("It has no summary.");
  const Document document;
  std::set<std::string> names;
  for (const Option& option : component.options()) {
    if (!names.insert(option.name).second) fail("There are two options called ", option.name, ".");
    if (option.help.empty()) fail("The option ", option.name, " has no help.");
    if (std::holds_alternative<std::monostate>(option.fallback)) continue;
    const Table written{.document = document, .key = table, .values = {{option.name, to_json(option.fallback)}}};
    if (written.value(option).index() != option.fallback.index())
      fail("The default of ", option.name, " has another type than the option. Write a number as 1.0, not 1.");
  }
}

}  // namespace

void check_component(Suite& suite, const std::string& kind, const std::string& name) {
  const std::map<std::string, void (*)(Suite&, const std::string&)> by_kind{
      {kind::family, check_family},       {kind::adapter, check_adapter},     {kind::objective, check_objective},
      {kind::optimizer, check_optimizer}, {kind::scheduler, check_scheduler}, {kind::compile, check_strategy}};
  std::cout << kind << " " << name << '\n';
  const auto options = [&] { require_sound_options(suite.catalog().get(kind, name), kind::table_of(kind)); };
  if (suite.check("options have help, and defaults that they accept", options)) by_kind.at(kind)(suite, name);
}

}  // namespace gesso::conformance
