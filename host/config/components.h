#pragma once

#include <gesso/component.h>

#include "config/check.h"
#include "config/config.h"

/// Chooses the plugin that a table names, and checks the table against the host's and that plugin's options together.
namespace gesso {

Chosen<Family> choose_family(const Table& table, Catalog& catalog);
Chosen<AdapterKind> choose_adapter(const Table& table, Catalog& catalog);
Chosen<Objective> choose_objective(const Table& table, Catalog& catalog);
Chosen<Optimizer> choose_optimizer(const Table& table, Catalog& catalog);
Chosen<Scheduler> choose_scheduler(const Table& table, Catalog& catalog);
std::vector<Chosen<Strategy>> choose_strategies(const Table& table, Catalog& catalog);

void warn_of_unused_key(const Table& table, const std::string& key, const std::string& chosen);

/// Those that can be loaded, in search order but for `first`.
AdapterKinds adapter_kinds(Catalog& catalog, const std::string& first = "");

/// With `table`, those of the host's keys there too.
Options default_options(const Component& component, const std::string& table = "");

/// Those that can be loaded, the highest first.
std::vector<std::pair<std::string, const Strategy*>> strategies_by_priority(Catalog& catalog);

}  // namespace gesso
