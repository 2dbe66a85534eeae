// The trees are as Slurm's cgroup plugins and container runtimes lay them out.

#include <doctest/doctest.h>

#include <map>

#include "files/atomic_write.h"
#include "util/system.h"

namespace gesso {
namespace {

std::optional<int64_t> limit_with(const std::string& groups, const std::map<std::string, std::string>& files) {
  const Draft root(fs::temp_directory_path() / "root");
  write_file(root.path() / "proc/self/cgroup", groups);
  for (const auto& [name, contents] : files) write_file(root.path() / "sys/fs/cgroup" / name, contents + "\n");
  return cgroup_memory_limit(root.path());
}

TEST_CASE("a task of Slurm's has the least memory limit of its ancestors") {
  const std::string job = "system.slice/slurmstepd.scope/job_7";
  CHECK(limit_with("0::/" + job + "/step_0/user/task_1\n", {{job + "/memory.max", "8000"},
                                                            {job + "/step_0/user/memory.max", "6000"},
                                                            {job + "/step_0/user/task_1/memory.max", "max"},
                                                            {job + "/step_1/memory.max", "10"}}) == 6000);
  CHECK(limit_with("5:cpuset:/other\n4:cpu,memory:/slurm/uid_0/job_7/step_0\n0::/\n",
                   {{"memory/memory.limit_in_bytes", "9223372036854771712"},
                    {"memory/other/memory.limit_in_bytes", "10"},
                    {"memory/slurm/uid_0/job_7/memory.limit_in_bytes", "8000"}}) == 8000);
}

TEST_CASE("a container has its memory limit at the root, whatever its path") {
  CHECK(limit_with("0::/\n", {{"memory.max", "5000"}}) == 5000);
  CHECK(limit_with("4:memory:/docker/abc\n", {{"memory/memory.limit_in_bytes", "5000"}}) == 5000);
  CHECK_FALSE(limit_with("0::/user.slice\n", {{"user.slice/memory.max", "max"}}).has_value());
}

}  // namespace
}  // namespace gesso
