#include "doctor/doctor.h"

#include <iostream>

#include "cli/commands.h"
#include "data/image_codec.h"
#include "hub/repository.h"
#include "util/outcome.h"

namespace gesso {

void doctor_command(const Arguments& arguments, Catalog& catalog) {
  for (Plugin& plugin : catalog.plugins()) catalog.load(plugin);
  doctor::Section versions = doctor::libraries();
  try {
    image_codec();
  } catch (const Error& error) {
    versions.findings.push_back({error.what(), doctor::Finding::failure});
  }
  std::vector sections{versions, doctor::gpus(), doctor::plugins(catalog),
                       doctor::machine({fs::current_path(), user_cache_folder(), hub_cache_folder()})};
  std::cout << doctor::text(sections) << std::flush;  // a kernel may crash
  std::cout << doctor::text({sections.emplace_back(doctor::kernels(catalog, arguments.device()))});
  for (const doctor::Section& section : sections) {
    if (std::ranges::count(section.findings, doctor::Finding::failure, &doctor::Finding::level) > 0)
      exit_with({.status = failed});
  }
}

}  // namespace gesso
