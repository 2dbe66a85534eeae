#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gesso {

/// Where a process stands among those of its run.
struct Place {
  int64_t rank = 0, ranks = 1;
  int64_t local_rank = 0, local_ranks = 1;  ///< on its machine; without LOCAL_WORLD_SIZE, only its last rank knows all
};

/// How the processes of a run find each other.
struct Meeting {
  Place place;
  std::string address;  ///< of the machine that has the store
  uint16_t port = 0;
  bool store_exists = false;     ///< torchrun has its own; otherwise rank 0 starts one
  std::string attempt;           ///< tells a restart from the runs before it in the same store
  std::optional<int> listening;  ///< the store's socket, where Gesso has started the ranks itself
};

/// The variable in which Gesso's launcher names that socket.
inline constexpr const char* listening_variable = "GESSO_STORE_SOCKET";

/// From the variables of torchrun, of Gesso's own launcher or of srun. Nothing for a process that none of them started.
std::optional<Meeting> meeting_from_environment();

/// The two ends of this machine's way to the store, as numbers.
struct Route {
  std::string from, to;
  bool is_loopback() const { return from.starts_with("127.") || from.starts_with("::ffff:127.") || from == "::1"; }
};

Route route_to_store(const Meeting& meeting);

}  // namespace gesso
