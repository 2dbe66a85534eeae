#include <algorithm>
#include <functional>
#include <iostream>

#include "cli/commands.h"
#include "report/comparison.h"
#include "report/run_reader.h"

namespace gesso {
namespace {

/// A folder that holds runs, as a sweep's does, stands for them.
std::set<fs::path> runs_at(const fs::path& folder) {
  std::set<fs::path> inside;
  std::error_code absent;
  if (!is_run(folder)) inside.insert(fs::directory_iterator(folder, absent), {});
  std::erase_if(inside, std::not_fn(is_run));
  return inside.empty() ? std::set{folder} : inside;
}

}  // namespace

void compare_command(const Arguments& arguments, Catalog& /*catalog*/) {
  std::vector<fs::path> folders;
  for (const fs::path& named : arguments.runs)
    std::ranges::copy(runs_at(resolve(fs::current_path(), named)), std::back_inserter(folders));
  const Json comparison = compare_runs(folders);
  std::cout << (arguments.json ? to_text(comparison, 2) + "\n" : comparison_text(comparison));
}

}  // namespace gesso
