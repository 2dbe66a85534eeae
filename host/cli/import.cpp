#include "import/import.h"

#include <gesso/log.h>

#include <iostream>

#include "cli/commands.h"
#include "files/atomic_write.h"
#include "files/text_file.h"

namespace gesso {

void import_command(const Arguments& arguments, Catalog& catalog) {
  const fs::path out = resolve(fs::current_path(), arguments.out.empty() ? "gesso.toml" : arguments.out);
  if (fs::exists(fs::symlink_status(out)))
    fail(out.string(), " already exists. Move it away, or name another file with -o.");
  const auto imported =
      import::import_text(read_text(arguments.input), {.file = arguments.input, .folder = out.parent_path()}, catalog);
  write_file(out, imported->toml());
  std::cout << (arguments.json ? to_text(imported->report(), 2) + "\n" : import::report_text(imported->report()))
            << std::flush;
  log::info(
      concat("Wrote ", out.string(), ". Next: gesso plan", arguments.out.empty() ? "" : " " + arguments.out.string()));
}

}  // namespace gesso
