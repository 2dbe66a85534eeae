#include <iostream>

#include "cli/commands.h"
#include "report/comparison.h"

namespace gesso {

void compare_command(const Arguments& arguments, Catalog& /*catalog*/) {
  std::vector<fs::path> folders;
  folders.reserve(arguments.runs.size());
  for (const fs::path& run : arguments.runs) folders.push_back(resolve(fs::current_path(), run));
  const Json comparison = compare_runs(folders);
  std::cout << (arguments.json ? to_text(comparison, 2) + "\n" : comparison_text(comparison));
}

}  // namespace gesso
