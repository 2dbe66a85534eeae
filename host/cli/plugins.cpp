#include <iostream>

#include "cli/commands.h"
#include "config/check.h"
#include "report/plan_json.h"
#include "util/text.h"

namespace gesso {
namespace {

Json component_json(const Plugin& plugin, const std::string& key, Catalog& catalog) {
  Json entry{{"kind", key.substr(0, key.find(':'))}, {"name", key.substr(key.find(':') + 1)}};
  if (const Plugin* first = catalog.provider(key); first != &plugin) entry["hidden_by"] = first->file.string();
  if (!plugin.loaded) return entry;

  const Component& component = *plugin.components.at(key);
  entry["summary"] = component.summary();
  entry["options"] = Json::array();
  for (const Option& option : component.options()) {
    entry["options"].push_back({{"name", option.name},
                                {"accepts", describe(option)},
                                {"default", to_json(option.fallback)},
                                {"help", option.help}});
  }
  if (const auto* family = dynamic_cast<const Family*>(&component)) entry.update(sharding_json(*family));
  return entry;
}

void print_component(const Json& component) {
  const auto text = [](const Json& from, const char* key) { return from.value(key, ""); };
  std::cout << "  " << text(component, "kind") << " " << text(component, "name");
  if (component.contains("summary")) std::cout << ": " << text(component, "summary");
  if (component.contains("hidden_by")) std::cout << " (hidden by " << text(component, "hidden_by") << ")";
  std::cout << '\n';
  for (const Json& option : component.value("options", Json::array())) {
    std::cout << "    " << text(option, "name") << " = " << option["default"] << "  # " << text(option, "help") << "; "
              << text(option, "accepts") << '\n';
  }
  if (!component.contains("wrap_classes")) return;
  std::cout << "    wraps " << join(component["wrap_classes"]) << '\n';
  if (component["exclusions"].empty()) std::cout << "    excludes nothing\n";
  for (const Json& exclusion : component["exclusions"]) {
    std::cout << "    excludes " << text(exclusion, "class") << ": " << text(exclusion, "reason") << '\n';
  }
}

}  // namespace

void plugins_command(const Arguments& arguments, Catalog& catalog) {
  Json plugins = Json::array();
  for (Plugin& plugin : catalog.plugins()) {
    const auto& keys = plugin.note.components;
    if (std::ranges::any_of(keys, [&](const std::string& key) { return catalog.provider(key) == &plugin; }))
      catalog.load(plugin);
    Json entry{{"name", plugin.note.name}, {"version", plugin.note.version}, {"file", plugin.file.string()}};
    if (!plugin.note.fault.empty()) entry["refused"] = plugin.note.fault;
    entry["components"] = Json::array();
    for (const std::string& key : keys) entry["components"].push_back(component_json(plugin, key, catalog));
    plugins.push_back(entry);
  }
  catalog.warn_about_unfit();

  if (arguments.json) {
    std::cout << to_text({{"plugins", plugins}}, 2) << '\n';
    return;
  }
  for (const Json& plugin : plugins) {
    std::cout << plugin.value("name", "") << " " << plugin.value("version", "") << "  " << plugin.value("file", "")
              << (plugin.contains("refused") ? "  (refused)\n" : "\n");
    for (const Json& component : plugin["components"]) print_component(component);
  }
}

}  // namespace gesso
