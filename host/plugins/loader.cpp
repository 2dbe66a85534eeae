#include "plugins/loader.h"

#include <gesso/family.h>
#include <gesso/optimizer.h>
#include <gesso/plugin.h>
#include <gesso/scheduler.h>
#include <gesso/strategy.h>

#include "config/schema.h"
#include "files/shared_library.h"
#include "plugins/catalog.h"

namespace gesso {
namespace {

const std::string& kind_of(const Component* component) {
  if (dynamic_cast<const Family*>(component) != nullptr) return kind::family;
  if (dynamic_cast<const Optimizer*>(component) != nullptr) return kind::optimizer;
  if (dynamic_cast<const Scheduler*>(component) != nullptr) return kind::scheduler;
  if (dynamic_cast<const Strategy*>(component) != nullptr) return kind::compile;
  fail("it registers something that is not a family, an optimizer, a scheduler or a compile strategy");
}

/// The host's later keys will go into a subtable called "gesso", so that they never clash with a plugin's.
void require_free_names(const std::string& kind, const std::string& name, const Component& component) {
  if (name == "gesso") fail("it has a ", kind, " called gesso, a name that is the host's");
  for (const Option& option : component.options()) {
    if (option.name.starts_with("gesso") ||
        std::ranges::count(host_options(kind::table_of(kind)), option.name, &Option::name) > 0)
      fail("its ", kind, " ", name, " has an option ", option.name, ", a name that is the host's");
  }
}

struct Collector final : Registry {
  void add(const std::string& name, std::unique_ptr<Component> component) override {
    const std::string& kind = kind_of(component.get());
    require_free_names(kind, name, *component);
    components[concat(kind, ":", name)] = std::move(component);
  }

  std::map<std::string, std::unique_ptr<Component>> components;
};

}  // namespace

std::map<std::string, std::unique_ptr<Component>> load_components(const fs::path& file,
                                                                  const std::vector<std::string>& listed) {
  Collector collector;
  load_function<void(Registry&)>(file, "gesso_register")(collector);
  for (const std::string& key : listed) {
    if (!collector.components.contains(key)) fail("GESSO_PLUGIN lists ", key, ", but the plugin does not register it");
  }
  for (const auto& [key, component] : collector.components) {
    if (std::ranges::count(listed, key) == 0) fail("it registers ", key, ", which GESSO_PLUGIN does not list");
  }
  return std::move(collector.components);
}

}  // namespace gesso
