#include "config/components.h"

#include <gesso/adapter.h>
#include <gesso/family.h>
#include <gesso/log.h>
#include <gesso/objective.h>
#include <gesso/optimizer.h>
#include <gesso/scheduler.h>
#include <gesso/strategy.h>

#include "config/schema.h"
#include "hub/repository.h"
#include "model/model_source.h"
#include "plugins/catalog.h"
#include "util/text.h"

namespace gesso {
namespace {

Value host_value(const Table& table, const std::string& name) {
  return table.value(*std::ranges::find(host_options(table.key), name, &Option::name));
}

/// `selector` is the key that names the component.
template <class Kind>
Chosen<Kind> choose(const Table& table, const std::string& selector, const std::string& name, Catalog& catalog,
                    const std::string& kind) {
  Chosen<Kind> chosen{.name = name};
  try {
    chosen.component = &dynamic_cast<const Kind&>(catalog.get(kind, name));
  } catch (const Error& error) {
    table.reject(selector, error.what(),
                 kind == kind::adapter ? concat(" Or \"", no_adapter, "\" trains all weights.") : "");
  }
  std::vector<Option> options = host_options(table.key);
  std::ranges::copy(chosen.component->options(), std::back_inserter(options));

  // A subtable is for the plugin of its name, and wins over the file's table when that plugin is chosen.
  Table shared = table;
  for (const auto& [key, value] : table.values.items()) {
    if (!value.is_object()) continue;
    shared.values.erase(key);
    if (catalog.provider(concat(kind, ":", key)) == nullptr) {
      log::warn(concat(table.document.origin(table.path(key)), ": [", table.path(key), "] is not used, because no ",
                       kind, " plugin has that name. The choices are: ", join(catalog.names(kind)), "."));
    }
  }
  chosen.options = shared.check(options);
  if (shared.values.contains(name))
    return chosen;  // an option that is called as its plugin is, so there is no subtable
  std::erase_if(options, [&](const Option& option) { return option.name == selector || option.name == "path"; });
  const Table own = table.child(name);
  const Options overrides = own.check(options);
  for (const auto& [key, value] : own.values.items()) {
    const bool overruled =
        table.document.from_command_line(table.path(key)) && !table.document.from_command_line(own.path(key));
    if (!overruled) chosen.options.set(key, overrides.values().at(key));
  }
  return chosen;
}

std::string detect_family(const Table& table, const std::string& location, Catalog& catalog) {
  const ModelSource files(location, {});
  for (const auto& [name, family] : catalog.usable(kind::family)) {
    if (dynamic_cast<const Family&>(*family).recognises(files)) return name;
  }
  std::string found = "It has no model_index.json, so it is not a diffusers folder";
  if (const StoredTensors* file = files.single_file()) {
    found = concat("Its architecture is unknown",
                   file->shapes.empty() ? "" : ", with tensors such as " + file->shapes.begin()->first);
  }
  for (const char* index : {"modular_model_index.json", "model_index.json"}) {
    if (files.has(index)) found = "It is a " + files.config(index).text("_class_name", "pipeline without a name");
  }
  table.reject("path", "No family recognises the model ", location, ". ", found,
               ". The families are: ", join(catalog.names(kind::family)), ".", catalog.refusals(kind::family));
}

/// "owner/name" is a hub id, unless there is a local folder called owner: then it is more likely a misspelt path.
std::string model_location(const Table& table) {
  auto path = std::get<std::string>(host_value(table, "path"));
  std::string written = table.values["path"].is_string() ? table.values["path"].get<std::string>() : "";
  if (is_hub_id(written) && !fs::exists(fs::path(path).parent_path())) return written;
  if (!fs::exists(path)) {
    table.reject("path", "The model ", path,
                 " does not exist. Set model.path to a diffusers folder, a single file or a hub id.");
  }
  return path;
}

}  // namespace

Chosen<Family> choose_family(const Table& table, Catalog& catalog) {
  if (!table.values.contains("path")) {
    table.check(host_options(table.key));  // it may be there, misspelt
    table.reject("path",
                 "model.path is missing. Under [model], set path to a diffusers folder, a single file or a hub id.");
  }
  const std::string location = model_location(table);
  const auto name = std::get<std::string>(host_value(table, "family"));
  auto chosen = choose<Family>(table, "family", name == "auto" ? detect_family(table, location, catalog) : name,
                               catalog, kind::family);
  chosen.options.set("path", location);
  return chosen;
}

// The options of other kinds are passed over, so that trying another kind is a matter of one word.
Chosen<AdapterKind> choose_adapter(const Table& table, Catalog& catalog) {
  const auto name = std::get<std::string>(host_value(table, "name"));
  const auto declares = [&](const std::string& kind_name, const std::string& key) {
    Plugin* plugin = catalog.provider(concat(kind::adapter, ":", kind_name));
    return plugin != nullptr && catalog.load(*plugin) &&
           std::ranges::count(catalog.get(kind::adapter, kind_name).options(), key, &Option::name) > 0;
  };
  Table own = table;
  for (const auto& entry : table.values.items()) {
    const std::string& key = entry.key();
    if (names_no_adapter(name) && entry.value().is_object()) own.values.erase(key);
    if (std::ranges::count(host_options(table.key), key, &Option::name) > 0 || declares(name, key)) continue;
    if (std::ranges::none_of(catalog.names(kind::adapter), [&](const auto& other) { return declares(other, key); }))
      continue;
    warn_of_unused_key(table, key, name);
    own.values.erase(key);
  }
  if (names_no_adapter(name)) return {.name = name, .options = own.check(host_options(table.key))};
  return choose<AdapterKind>(own, "name", name, catalog, kind::adapter);
}

void warn_of_unused_key(const Table& table, const std::string& key, const std::string& chosen) {
  log::warn(concat(table.path(key), " is not used, because ", table.path("name"), " is \"", chosen, "\"."));
}

AdapterKinds adapter_kinds(Catalog& catalog, const std::string& first) {
  AdapterKinds kinds;
  for (const auto& [name, component] : catalog.usable(kind::adapter))
    kinds.emplace(name == first ? kinds.begin() : kinds.end(), name, &dynamic_cast<const AdapterKind&>(*component));
  return kinds;
}

Chosen<Objective> choose_objective(const Table& table, Catalog& catalog) {
  return choose<Objective>(table, "name", std::get<std::string>(host_value(table, "name")), catalog, kind::objective);
}

Chosen<Optimizer> choose_optimizer(const Table& table, Catalog& catalog) {
  return choose<Optimizer>(table, "name", std::get<std::string>(host_value(table, "name")), catalog, kind::optimizer);
}

Chosen<Scheduler> choose_scheduler(const Table& table, Catalog& catalog) {
  return choose<Scheduler>(table, "name", std::get<std::string>(host_value(table, "name")), catalog, kind::scheduler);
}

Options default_options(const Component& component, const std::string& table) {
  Options options;
  if (!table.empty()) {
    for (const Option& option : host_options(table)) options.set(option.name, option.fallback);
  }
  for (const Option& option : component.options()) options.set(option.name, option.fallback);
  return options;
}

std::vector<std::pair<std::string, const Strategy*>> strategies_by_priority(Catalog& catalog) {
  std::vector<std::pair<std::string, const Strategy*>> strategies;
  for (const auto& [name, component] : catalog.usable(kind::compile))
    strategies.emplace_back(name, &dynamic_cast<const Strategy&>(*component));
  std::ranges::stable_sort(strategies, std::greater(), [](const auto& entry) { return entry.second->priority(); });
  return strategies;
}

std::vector<Chosen<Strategy>> choose_strategies(const Table& table, Catalog& catalog) {
  const auto name = std::get<std::string>(host_value(table, "name"));
  if (name != "auto") return {choose<Strategy>(table, "name", name, catalog, kind::compile)};

  const auto usable = strategies_by_priority(catalog);
  if (usable.empty()) fail("There is no compile strategy to run the model with.", catalog.refusals(kind::compile));
  std::vector<Chosen<Strategy>> able;
  std::exception_ptr first_fault;
  for (const auto& entry : usable) {
    try {
      able.push_back(choose<Strategy>(table, "name", entry.first, catalog, kind::compile));
    } catch (const Error&) {
      if (!first_fault) first_fault = std::current_exception();
    }
  }
  if (able.empty()) std::rethrow_exception(first_fault);
  return able;
}

}  // namespace gesso
