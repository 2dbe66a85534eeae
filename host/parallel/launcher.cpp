#include "parallel/launcher.h"

#include <gesso/error.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>
#include <thread>
#include <utility>

#include "files/paths.h"
#include "util/place.h"
#include "util/progress.h"
#include "util/signals.h"

namespace gesso {
namespace {

/// How long the others get to end by themselves after a rank has.
constexpr double seconds_of_grace = 10;

/// The socket and its port. Left to itself, the store would listen on every interface.
std::pair<int, uint16_t> listen_on_loopback() {
  const int listening = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (listening < 0 || bind(listening, generic, size) != 0 || listen(listening, SOMAXCONN) != 0 ||
      getsockname(listening, generic, &size) != 0)
    fail("Cannot open a port on loopback for the ranks to meet: ", std::strerror(errno), ".");
  return {listening, ntohs(address.sin_port)};
}

void set(const char* name, const auto& value) { setenv(name, concat(value).c_str(), 1); }
void set_default(const char* name, const auto& value) { setenv(name, concat(value).c_str(), 0); }

void describe_run(int64_t ranks) {
  const auto [listening, port] = listen_on_loopback();
  set(listening_variable, listening);
  set("MASTER_ADDR", "127.0.0.1");
  set("MASTER_PORT", port);
  set("WORLD_SIZE", ranks);
  set("LOCAL_WORLD_SIZE", ranks);
  set("GLOO_SOCKET_IFNAME", "lo");
  set("NCCL_SOCKET_IFNAME", "lo");
  unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  set_default("OMP_NUM_THREADS", std::max<int64_t>(1, CPU_COUNT(&cores) / ranks));
}

pid_t start_rank(int64_t rank, const std::vector<char*>& words) {
  set("RANK", rank);
  set("LOCAL_RANK", rank);
  const fs::path program = fs::read_symlink("/proc/self/exe");
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) fail("Cannot start rank ", rank, ": ", std::strerror(errno), ".");
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Ctrl-C reaches a rank only through the launcher, so that one press does not count as two.
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  sigprocmask(SIG_SETMASK, &interrupt, nullptr);
  if (getppid() == parent) execv(program.c_str(), words.data());
  _exit(failed);
}

Outcome outcome_of_rank(int64_t rank, int status) {
  if (WIFEXITED(status)) return {.status = WEXITSTATUS(status)};
  const int signal = WTERMSIG(status);
  if (signal == SIGTERM && stop_requested()) return {.status = first_signal + signal};
  return {.status = failed,
          .message = concat("Rank ", rank, " was killed by signal ", signal, " (", strsignal(signal), ")",
                            signal == SIGKILL ? ", perhaps because the machine ran out of memory" : "",
                            ". Train again to continue from the newest checkpoint.")};
}

}  // namespace

Outcome launch_ranks(int64_t ranks, std::vector<std::string> words) {
  describe_run(ranks);
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  std::map<pid_t, int64_t> running;
  for (int64_t rank = 0; rank < ranks; ++rank) running[start_rank(rank, pointers)] = rank;
  const auto send = [&](int signal) {
    for (const auto& [process, rank] : running) kill(process, signal);
  };

  std::optional<Outcome> first;
  Stopwatch since_first;
  for (bool passed_on = false; !running.empty();) {
    if (stop_requested() && !std::exchange(passed_on, true)) send(SIGTERM);
    if (first && (!first->message.empty() || since_first.seconds() > seconds_of_grace)) send(SIGKILL);
    int status = 0;
    const auto ended = running.extract(waitpid(-1, &status, WNOHANG));
    if (!ended) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    } else if (!first) {
      first = outcome_of_rank(ended.mapped(), status);
      since_first = {};
    }
  }
  if (first->status > first_signal && stop_requested()) first->status = first_signal + stop_signal();
  return *first;
}

}  // namespace gesso
