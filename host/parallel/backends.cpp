#include "parallel/backends.h"

#include <c10/util/Logging.h>
#include <gesso/error.h>
#include <gesso/log.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <thread>

#include "report/progress.h"
#include "util/signals.h"
#include "util/text.h"

namespace gesso {
namespace {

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
  StorePointer store = open_store(meeting, timeout);
  store->set(concat("came/", meeting.place.rank), "1");
  store->add("came", 1);
  for (const Stopwatch waited; store->add("came", 0) < meeting.place.ranks;) {
    stop_if_requested();
    std::this_thread::sleep_for(std::chrono::milliseconds(10 + meeting.place.ranks));
    if (waited.seconds() < static_cast<double>(timeout.count())) continue;
    std::vector<std::string> missing;
    for (int64_t rank = 0; rank < meeting.place.ranks; ++rank) {
      if (!store->check({concat("came/", rank)})) missing.push_back(concat("rank ", rank));
    }
    if (!missing.empty())
      fail("After distributed.timeout (", timeout.count(), " s) the run is still without ", join_some(missing, 8),
           ". Check that all were started, and what they printed.");
  }
  return store;
}

// By default Gloo looks up the machine's own name, which often gives a loopback address that no other can reach.
BackendPointer connect_gloo(const StorePointer& store, int rank, int ranks, const Meeting& meeting) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(collective_timeout);
  const char* interface = std::getenv("GLOO_SOCKET_IFNAME");
  try {
    options->devices = {interface != nullptr ? Gloo::createDeviceForInterface(interface)
                                             : Gloo::createDeviceForHostname(own_address(meeting))};
    return c10::make_intrusive<Gloo>(store, rank, ranks, options);
  } catch (const std::exception& error) {
    fail("The ranks cannot connect to each other: ", first_line(error),
         "\nSet GLOO_SOCKET_IFNAME to the interface that joins the machines.");
  }
}

}  // namespace gesso
