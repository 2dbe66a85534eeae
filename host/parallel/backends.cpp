#include "parallel/backends.h"

#include <c10/util/Logging.h>
#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <future>
#include <thread>

#include "util/progress.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

constexpr std::chrono::seconds first_notice{5};
constexpr const char* outer_address = "rank 0 from outside";

/// Other ranks than the first say only errors at this stage.
void say_waiting(const Place& place, const std::string& whom) {
  if (place.rank > 0) log::set_voice(log::Voice::warnings);
  log::warn(concat("Rank ", place.rank, " of ", place.ranks, " is waiting for ", whom, "."));
  if (place.rank > 0) log::set_voice(log::Voice::errors);
}

std::string missing_ranks(const StorePointer& store, int64_t ranks) {
  std::vector<std::string> missing;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    if (!store->check({concat("arrived/", rank)})) missing.push_back(concat("rank ", rank));
  }
  return join_some(missing, 8);
}

StorePointer open_store(const Meeting& meeting, std::chrono::seconds timeout) {
  const bool serves = meeting.place.rank == 0 && !meeting.store_exists;
  try {
    const c10d::TCPStoreOptions options{.port = meeting.port,
                                        .isServer = serves,
                                        .waitWorkers = false,
                                        .timeout = timeout,
                                        .masterListenFd = serves ? meeting.listening : std::nullopt};
    return c10::make_intrusive<c10d::PrefixStore>("gesso" + meeting.attempt,
                                                  c10::make_intrusive<c10d::TCPStore>(meeting.address, options));
  } catch (const c10::Error& error) {
    fail("Cannot ", serves ? "wait for the other ranks" : "reach rank 0", " at ", meeting.address, ":", meeting.port,
         ": ", first_line(error), "\nCheck MASTER_ADDR and MASTER_PORT, and that no firewall is in the way.");
  }
}

}  // namespace

StorePointer meet(const Meeting& meeting, std::chrono::seconds timeout) {
  // c10d prints a stack trace for each connection that fails.
  if (std::getenv("TORCH_CPP_LOG_LEVEL") == nullptr) FLAGS_caffe2_log_level = c10::GLOG_FATAL;
  const Place& place = meeting.place;
  auto opening = std::async(std::launch::async, open_store, meeting, timeout);
  for (auto pause = first_notice; opening.wait_for(pause) != std::future_status::ready; pause *= 2) {
    if (place.local_rank == 0 || place.rank == 1)
      say_waiting(place, concat("rank 0 at ", meeting.address, ":", meeting.port));
  }
  StorePointer store = opening.get();
  if (const Route route = route_to_store(meeting); !route.is_loopback()) store->set(outer_address, route.to);
  store->set(concat("arrived/", place.rank), "1");
  store->add("arrived", 1);
  auto notice = std::min(first_notice, timeout);
  for (const Stopwatch waited; store->add("arrived", 0) < place.ranks;) {
    stop_if_requested();
    std::this_thread::sleep_for(std::chrono::milliseconds(10 + place.ranks));
    if (waited.seconds() < static_cast<double>(notice.count())) continue;
    const std::string missing = place.rank == 0 || notice == timeout ? missing_ranks(store, place.ranks) : "";
    if (!missing.empty() && notice == timeout)
      fail("After distributed.timeout (", timeout.count(), " s) the run is still without ", missing,
           ". Check that all were started, and what they printed.");
    if (!missing.empty()) say_waiting(place, missing);
    notice = std::min(3 * notice, timeout);
  }
  return store;
}

// Debian and Ubuntu give a machine's own name a loopback address. Rank 0's machine then takes the one by which the
// others reached it.
std::string own_address(const StorePointer& store, const Meeting& meeting) {
  const Route route = route_to_store(meeting);
  return route.is_loopback() && store->check({outer_address}) ? store->get_to_str(outer_address) : route.from;
}

// By default Gloo looks up the machine's own name, which often gives a loopback address that no other can reach.
BackendPointer connect_gloo(const StorePointer& store, int rank, int ranks, const std::string& address) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(collective_timeout);
  const char* interface = std::getenv("GLOO_SOCKET_IFNAME");
  try {
    options->devices = {interface != nullptr ? Gloo::createDeviceForInterface(interface)
                                             : Gloo::createDeviceForHostname(address)};
    return c10::make_intrusive<Gloo>(store, rank, ranks, options);
  } catch (const std::exception& error) {
    fail("The ranks cannot connect to each other: ", first_line(error),
         "\nSet GLOO_SOCKET_IFNAME to the interface that joins the machines.");
  }
}

}  // namespace gesso
