#include "files/child.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "util/outcome.h"
#include "util/text.h"

namespace gesso {

pid_t start_gesso(std::vector<std::string> words, const Descriptor& output, const Descriptor& errors) {
  words.insert(words.begin(), library_folder().parent_path().parent_path() / "bin/gesso");
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output.number(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, errors.number(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t child = 0;
  const int fault = posix_spawn(&child, pointers[0], &files, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (fault != 0) fail("Cannot start ", words[0], ": ", std::strerror(fault), ".");
  return child;
}

int exit_status(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : first_signal + WTERMSIG(wait_status);
}

std::string tail_of(const fs::path& file, int64_t bytes) {
  std::error_code absent;
  if (!fs::is_regular_file(fs::symlink_status(file, absent))) return "";
  std::ifstream stream(file, std::ios::ate);
  const int64_t start = std::max<int64_t>(0, static_cast<int64_t>(stream.tellg()) - bytes);
  stream.seekg(start);
  const std::string text(std::istreambuf_iterator<char>(stream), {});
  return start > 0 ? text.substr(text.find('\n') + 1) : text;
}

std::string last_error(const std::string& printed) {
  constexpr std::string_view start = "\nerror: ";
  const std::string lines = "\n" + printed;
  const size_t found = lines.rfind(start);
  return found == std::string::npos ? "" : std::string(trim(lines.substr(found + start.size())));
}

}  // namespace gesso
