#include "files/child.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <thread>
#include <utility>

#include "files/scratch.h"
#include "util/outcome.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

enum class Session : bool { shared, own };

pid_t spawn(std::vector<std::string> words, int output, int errors, Session session) {
  words.insert(words.begin(), library_folder().parent_path().parent_path() / "bin/gesso");
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;  // `catch_stop_signals` blocks them on this thread
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(
      &attributes, session == Session::own ? POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID : POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int fault = posix_spawn(&child, pointers[0], &files, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (fault != 0) fail("Cannot start ", words[0], ": ", std::strerror(fault), ".");
  return child;
}

// A terminal's Ctrl-C reaches the child too, and a second SIGINT would end it unsaved. So it is passed on as SIGTERM.
int wait_for(pid_t child) {
  int status = 0;
  for (bool passed_on = false; waitpid(child, &status, WNOHANG) == 0;) {
    if (stop_requested() && !std::exchange(passed_on, true)) kill(child, SIGTERM);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return exit_status(status);
}

}  // namespace

pid_t start_gesso(std::vector<std::string> words, const Descriptor& output, const Descriptor& errors) {
  return spawn(std::move(words), output.number(), errors.number(), Session::own);
}

Printed run_gesso(std::vector<std::string> words) {
  const Scratch output;
  const Scratch errors;
  const int status = wait_for(spawn(std::move(words), output.open().number(), errors.open().number(), Session::shared));
  return {.status = status, .output = output.contents(), .errors = errors.contents()};
}

Printed run_gesso_aloud(std::vector<std::string> words) {
  const Scratch output;
  const int status = wait_for(spawn(std::move(words), output.open().number(), STDERR_FILENO, Session::shared));
  return {.status = status, .output = output.contents()};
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
