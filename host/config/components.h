#pragma once

#include <gesso/component.h>

#include "config/check.h"
#include "config/config.h"

/// Chooses the plugin that a table names, and checks the table against the host's and that plugin's options together.
namespace gesso {

Chosen<Family> choose_family(const Table& table, Catalog& catalog);
Chosen<Optimizer> choose_optimizer(const Table& table, Catalog& catalog);
Chosen<Scheduler> choose_scheduler(const Table& table, Catalog& catalog);
std::vector<Chosen<Strategy>> choose_strategies(const Table& table, Catalog& catalog);

Options default_options(const Component& component);

/// Those that can be loaded, the highest first.
std::vector<std::pair<std::string, const Strategy*>> strategies_by_priority(Catalog& catalog);

}  // namespace gesso
