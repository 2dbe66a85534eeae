#include <map>

#include "cli/commands.h"
#include "config/schema.h"
#include "util/outcome.h"

namespace {

using namespace gesso;

void run(const Arguments& arguments) {
  const std::map<std::string, void (*)(const Arguments&, Catalog&)> commands{
      {"init", init_command},       {"plan", plan_command},         {"cache", cache_command},
      {"train", train_command},     {"sample", sample_command},     {"import", import_command},
      {"plugins", plugins_command}, {"doctor", doctor_command},     {"dataset", dataset_command},
      {"caption", caption_command}, {"settings", settings_command}, {"sweep", sweep_command},
      {"grid", grid_command},       {"compare", compare_command},   {"export", export_command},
      {"adapter", adapter_command}, {"serve", serve_command},       {"check-plugin", check_plugin_command}};
  Catalog catalog(arguments.plugins, arguments.plugin_folders, host_options);
  commands.at(arguments.command)(arguments, catalog);
}

}  // namespace

int main(int count, char** words) {
  try {
    if (const auto arguments = parse_arguments(count, words)) run(*arguments);
    exit_with({});
  } catch (const std::exception&) {
    exit_with(outcome_of_exception());
  }
}
