#include "util/place.h"

#include <fcntl.h>
#include <gesso/error.h>
#include <netdb.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <limits>
#include <memory>
#include <regex>

#include "util/system.h"

namespace gesso {
namespace {

int64_t number(const char* name, int64_t least, int64_t most, std::optional<int64_t> fallback = {}) {
  const std::string text = variable(name);
  if (text.empty() && fallback) return *fallback;
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || value < least || value > most) {
    fail("The environment says that this is one of several processes, but ", name, " is \"", text,
         "\", and should be from ", least, " to ", most, ". Start Gesso with --nproc, torchrun or srun.");
  }
  return value;
}

constexpr int64_t most_ranks = 1 << 20;
constexpr int64_t last_port = 65535;

/// "gpu[07-12,15],login" starts with gpu07.
std::string first_host(const std::string& list) {
  const std::string hosts = std::regex_replace(list, std::regex(R"(\[(\d+)[^\]]*\])"), "$1");
  return hosts.substr(0, hosts.find(','));
}

/// "8(x3),4" gives three machines 8 tasks and a fourth 4.
int64_t tasks_on_machine(const std::string& list, int64_t machine) {
  const std::regex entry(R"((\d{1,6})(?:\(x(\d{1,6})\))?)");
  for (auto found = std::sregex_iterator(list.begin(), list.end(), entry); found != std::sregex_iterator(); ++found) {
    machine -= (*found)[2].matched ? std::stoll((*found)[2]) : 1;
    if (machine < 0) return std::stoll((*found)[1]);
  }
  return 1;
}

Meeting as_torchrun_says() {
  Meeting meeting{.address = variable("MASTER_ADDR"),
                  .store_exists = variable("TORCHELASTIC_USE_AGENT_STORE") == "True",
                  .attempt = variable("TORCHELASTIC_RESTART_COUNT")};
  Place& place = meeting.place;
  place.ranks = number("WORLD_SIZE", 1, most_ranks);
  place.rank = number("RANK", 0, place.ranks - 1);
  place.local_rank = number("LOCAL_RANK", 0, place.rank, 0);
  place.local_ranks = number("LOCAL_WORLD_SIZE", place.local_rank + 1, place.ranks, place.local_rank + 1);
  meeting.port = static_cast<uint16_t>(number("MASTER_PORT", 1, last_port));
  if (!variable(listening_variable).empty())
    meeting.listening = static_cast<int>(number(listening_variable, 0, 1 << 30));
  return meeting;
}

Meeting as_slurm_says() {
  Meeting meeting{.address = variable("MASTER_ADDR")};
  Place& place = meeting.place;
  place.ranks = number("SLURM_STEP_NUM_TASKS", 1, most_ranks);
  place.rank = number("SLURM_PROCID", 0, place.ranks - 1);
  place.local_rank = number("SLURM_LOCALID", 0, place.rank);
  place.local_ranks = std::max(place.local_rank + 1, tasks_on_machine(variable("SLURM_STEP_TASKS_PER_NODE"),
                                                                      number("SLURM_NODEID", 0, most_ranks, 0)));
  if (meeting.address.empty()) meeting.address = first_host(variable("SLURM_STEP_NODELIST"));
  // Jobs that share a machine need ports of their own.
  const int64_t job = number("SLURM_JOB_ID", 0, std::numeric_limits<int64_t>::max(), 0);
  meeting.port = static_cast<uint16_t>(number("MASTER_PORT", 1, last_port, 20000 + job % 10000));
  return meeting;
}

/// `srun --pty` gives its terminal to task 0 alone, and sets the step's size all the same. The tasks of an srun within
/// that shell inherit the variable, but have no terminal. Where this process is the task itself, there is no shell.
bool in_interactive_step() {
  if (variable("SLURM_PTY_PORT").empty() || variable("SLURM_TASK_PID") == std::to_string(getpid())) return false;
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);  // nohup takes it from stdin
  if (terminal >= 0) close(terminal);
  return terminal >= 0 || isatty(STDIN_FILENO) != 0;
}

std::string as_number(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> name{};
  getnameinfo(address, size, name.data(), name.size(), nullptr, 0, NI_NUMERICHOST);
  return name.data();
}

}  // namespace

// A batch script has SLURM_NTASKS and SLURM_PROCID too, though it is one process. Only srun sets the step's size.
std::optional<Meeting> meeting_from_environment() {
  const auto several = [](const char* name) { return !variable(name).empty() && variable(name) != "1"; };
  const bool by_srun = several("SLURM_STEP_NUM_TASKS") && !in_interactive_step();
  if (!several("WORLD_SIZE") && !by_srun) return std::nullopt;
  Meeting meeting =
      several("WORLD_SIZE") && (!variable("RANK").empty() || !by_srun) ? as_torchrun_says() : as_slurm_says();
  if (meeting.address.empty()) fail("MASTER_ADDR is not set. Set it to the address of the machine that has rank 0.");
  return meeting;
}

// Connecting a datagram socket sends nothing. It only makes the system choose a route.
Route route_to_store(const Meeting& meeting) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(meeting.address.c_str(), "1", &hints, &found))
    fail("Cannot find ", meeting.address, ", where the ranks are to meet: ", gai_strerror(error),
         ". Check MASTER_ADDR.");
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owned(found, freeaddrinfo);
  Route route;
  for (; found != nullptr && route.from.empty(); found = found->ai_next) {
    const int probe = socket(found->ai_family, SOCK_DGRAM, 0);
    if (probe < 0) continue;
    sockaddr_storage own{};
    socklen_t size = sizeof own;
    if (connect(probe, found->ai_addr, found->ai_addrlen) == 0 &&
        getsockname(probe, reinterpret_cast<sockaddr*>(&own), &size) == 0)
      route = {.from = as_number(reinterpret_cast<sockaddr*>(&own), size),
               .to = as_number(found->ai_addr, found->ai_addrlen)};
    close(probe);
  }
  if (route.from.empty())
    fail("This machine has no route to ", meeting.address, ", where the ranks are to meet. Check MASTER_ADDR.");
  return route;
}

}  // namespace gesso
