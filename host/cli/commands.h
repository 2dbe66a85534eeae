#pragma once

#include "cli/arguments.h"
#include "config/config.h"
#include "plugins/catalog.h"

/// Each command prints its result on standard output, and throws if it has none.
namespace gesso {

void init_command(const Arguments& arguments, Catalog& catalog);
void plan_command(const Arguments& arguments, Catalog& catalog);
void cache_command(const Arguments& arguments, Catalog& catalog);
void train_command(const Arguments& arguments, Catalog& catalog);
void sample_command(const Arguments& arguments, Catalog& catalog);
void dataset_command(const Arguments& arguments, Catalog& catalog);
void caption_command(const Arguments& arguments, Catalog& catalog);
void settings_command(const Arguments& arguments, Catalog& catalog);
void sweep_command(const Arguments& arguments, Catalog& catalog);
void grid_command(const Arguments& arguments, Catalog& catalog);
void compare_command(const Arguments& arguments, Catalog& catalog);
void export_command(const Arguments& arguments, Catalog& catalog);
void adapter_command(const Arguments& arguments, Catalog& catalog);
void import_command(const Arguments& arguments, Catalog& catalog);
void plugins_command(const Arguments& arguments, Catalog& catalog);
void check_plugin_command(const Arguments& arguments, Catalog& catalog);
void doctor_command(const Arguments& arguments, Catalog& catalog);
void serve_command(const Arguments& arguments, Catalog& catalog);

/// The config that the arguments name, with their changes.
Config config_from(const Arguments& arguments, Catalog& catalog, Need need);
/// The same for settings that are not in the arguments' file.
Config config_from(Document document, const Arguments& arguments, Catalog& catalog, Need need);

}  // namespace gesso
