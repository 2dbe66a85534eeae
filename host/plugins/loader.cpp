#include "plugins/loader.h"

#include <gesso/family.h>
#include <gesso/optimizer.h>
#include <gesso/plugin.h>
#include <gesso/scheduler.h>
#include <gesso/strategy.h>

#include "plugins/catalog.h"
#include "plugins/shared_library.h"

namespace gesso {
namespace {

const std::string& kind_of(const Component* component) {
  if (dynamic_cast<const Family*>(component) != nullptr) return kind::family;
  if (dynamic_cast<const Optimizer*>(component) != nullptr) return kind::optimizer;
  if (dynamic_cast<const Scheduler*>(component) != nullptr) return kind::scheduler;
  if (dynamic_cast<const Strategy*>(component) != nullptr) return kind::compile;
  fail("it registers something that is not a family, an optimizer, a scheduler or a compile strategy");
}

struct Collector final : Registry {
  void add(const std::string& name, std::unique_ptr<Component> component) override {
    const std::string key = kind_of(component.get()) + ":" + name;
    components[key] = std::move(component);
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
