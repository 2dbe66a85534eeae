#include <gesso/log.h>

#include <thread>

#include "cli/commands.h"
#include "web/api.h"

namespace gesso {

void serve_command(const Arguments& arguments, Catalog& catalog) {
  unsetenv("SLURM_STEP_NUM_TASKS");  // in a shell of `srun --pty`, a run would wait for the other tasks
  std::vector<std::string> flags;
  for (const fs::path& file : arguments.plugins) flags.insert(flags.end(), {"--plugin", file});
  for (const fs::path& folder : arguments.plugin_folders) flags.insert(flags.end(), {"--plugin-dir", folder});
  const web::Roots roots(arguments.roots);
  const web::Form form(roots, catalog, flags);
  catalog.warn_about_unfit();
  web::Runs runs(roots, flags);

  const std::jthread tender([&](const std::stop_token& stop) {
    // It sleeps first, so that a server which cannot listen starts nothing.
    while (std::this_thread::sleep_for(std::chrono::milliseconds(500)), !stop.stop_requested()) {
      try {
        runs.tend();
      } catch (const std::exception& error) {
        log::warn(error.what());
      }
    }
  });
  web::serve({.host = arguments.host, .port = arguments.port, .allowed_hosts = arguments.allowed_hosts},
             [&](const web::Request& request) { return web::answer(request, roots, form, runs); });
}

}  // namespace gesso
