#include <gesso/runtime/log_sinks.h>

#include <map>

#include "cli/commands.h"
#include "util/errors.h"
#include "util/signals.h"

namespace {

using namespace gesso;

enum Status : uint8_t { done = 0, failed = 1, refused = 2, first_signal = 128 };

void run(const Arguments& arguments) {
  const std::map<std::string, void (*)(const Arguments&, Catalog&)> commands{
      {"init", init_command},   {"plan", plan_command},     {"cache", cache_command},
      {"train", train_command}, {"sample", sample_command}, {"plugins", plugins_command}};
  Catalog catalog(arguments.plugins, arguments.plugin_folders);
  commands.at(arguments.command)(arguments, catalog);
}

}  // namespace

int main(int count, char** words) {
  try {
    if (const auto arguments = parse_arguments(count, words)) run(*arguments);
    return done;
  } catch (const Stopped& stopped) {
    return first_signal + stopped.signal;
  } catch (const Error& error) {
    log::error(error.what());
    return refused;
  } catch (const fs::filesystem_error& error) {
    log::error(concat("Cannot use ", error.path1().string(), ": ", error.code().message(),
                      ". Check the path and its permissions."));
    return refused;
  } catch (const std::exception& error) {
    log::error(message_of(error));
    return failed;
  }
}
