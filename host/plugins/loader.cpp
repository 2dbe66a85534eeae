#include "plugins/loader.h"

#include <gesso/adapter.h>
#include <gesso/family.h>
#include <gesso/objective.h>
#include <gesso/optimizer.h>
#include <gesso/plugin.h>
#include <gesso/scheduler.h>
#include <gesso/strategy.h>

#include "files/shared_library.h"

namespace gesso {
namespace {

const std::string& kind_of(const Component* component) {
  if (dynamic_cast<const Family*>(component) != nullptr) return kind::family;
  if (dynamic_cast<const AdapterKind*>(component) != nullptr) return kind::adapter;
  if (dynamic_cast<const Objective*>(component) != nullptr) return kind::objective;
  if (dynamic_cast<const Optimizer*>(component) != nullptr) return kind::optimizer;
  if (dynamic_cast<const Scheduler*>(component) != nullptr) return kind::scheduler;
  if (dynamic_cast<const Strategy*>(component) != nullptr) return kind::compile;
  fail(
      "it registers something that is not a family, an adapter, an objective, an optimizer, a scheduler or a compile "
      "strategy");
}

/// The host's later keys will go into a subtable called "gesso", so that they never clash with a plugin's.
void require_free_names(const std::string& kind, const std::string& name, const Component& component,
                        HostOptions host_options) {
  if (name == "gesso" || (kind == kind::adapter && names_no_adapter(name)))
    fail("its ", kind, " is called ", name, ", a name that is the host's");
  for (const Option& option : component.options()) {
    if (option.name.starts_with("gesso") ||
        std::ranges::count(host_options(kind::table_of(kind)), option.name, &Option::name) > 0)
      fail("its ", kind, " ", name, " has an option ", option.name, ", a name that is the host's");
  }
}

struct Collector final : Registry {
  void add(const std::string& name, std::unique_ptr<Component> component) override {
    const std::string& kind = kind_of(component.get());
    require_free_names(kind, name, *component, host_options);
    components[concat(kind, ":", name)] = std::move(component);
  }

  std::map<std::string, std::unique_ptr<Component>> components;
  HostOptions host_options = nullptr;
};

}  // namespace

std::map<std::string, std::unique_ptr<Component>> load_components(const Plugin& plugin, HostOptions host_options) {
  const std::vector<std::string>& listed = plugin.note.components;
  Collector collector;
  collector.host_options = host_options;
  load_function<void(Registry&)>(plugin.file, "gesso_register")(collector);
  for (const std::string& key : listed) {
    if (!collector.components.contains(key)) fail("GESSO_PLUGIN lists ", key, ", but the plugin does not register it");
  }
  for (const auto& [key, component] : collector.components) {
    if (std::ranges::count(listed, key) == 0) fail("it registers ", key, ", which GESSO_PLUGIN does not list");
  }
  return std::move(collector.components);
}

}  // namespace gesso
