#include "report/fast_paths.h"

#include <gesso/error.h>
#include <gesso/runtime/fast_path_log.h>
#include <gesso/runtime/op_table.h>

#include "util/text.h"

namespace gesso {

std::string fast_paths_text() {
  fast_path::Log log = fast_path::so_far();
  for (const std::string& name : idle_kernels())
    log.unsuited.emplace(name, "it takes none of this run's shapes and types");
  for (const auto& [path, warning] : log.failed) log.unsuited[path] = "it failed, as a warning above says";

  std::vector<std::string> lines;
  if (!log.taken.empty()) lines.emplace_back("Fast paths taken:");
  for (const auto& [path, work] : log.taken)
    lines.push_back(concat("  ", path, " for ", join({work.begin(), work.end()})));
  if (!log.unsuited.empty()) lines.emplace_back("Not taken:");
  for (const auto& [path, reason] : log.unsuited) lines.push_back(concat("  ", path, ": ", reason));
  return join(lines, "\n");
}

}  // namespace gesso
