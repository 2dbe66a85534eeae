#include "parallel/heartbeat.h"

#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>

#include <thread>

#include "report/watchdog.h"
#include "util/system.h"
#include "util/text.h"

namespace gesso {
namespace {

using namespace std::chrono_literals;

/// The silence after which a rank counts as lost; and the same once a connection has failed.
constexpr auto patience = 20s;
constexpr auto alarmed_patience = 3s;

constexpr const char* way_out = " Train again to continue from the newest checkpoint.";

[[noreturn]] void sleep_for_ever() {
  for (;;) std::this_thread::sleep_for(1h);
}

}  // namespace

Heartbeat::Clock::duration Heartbeat::Watched::still_for(int64_t now) {
  if (std::exchange(value, now) != now) changed = Clock::now();
  return Clock::now() - changed;
}

Heartbeat::Heartbeat(const StorePointer& store, const Meeting& meeting, std::chrono::seconds timeout)
    : store_(store->clone()),
      meeting_(meeting),
      timeout_(timeout),
      interval_(std::min<int64_t>(50 + meeting.place.ranks, 1000)) {
  std::thread([this] {
    try {
      for (;; std::this_thread::sleep_for(interval_)) beat();
    } catch (const std::exception&) {
      alarmed_ = true;
    }
  }).detach();
  std::thread([this] { watch_store(); }).detach();
}

void Heartbeat::propose(const Outcome& outcome) {
  const std::scoped_lock lock(mutex_);
  if (!proposed_) proposed_ = outcome;
}

void Heartbeat::end_run(const Outcome& outcome) {
  propose(outcome);
  sleep_for_ever();
}

void Heartbeat::connection_failed(const std::string& why) {
  alarmed_ = true;
  std::this_thread::sleep_for(3 * alarmed_patience);
  end_run({failed, concat("Rank ", meeting_.place.rank, " lost its connection to another: ", why,
                          "\nCheck the network.", way_out)});
}

// One rank that is stuck soon stops all, so the run is stuck when none of them gets anything done.
std::optional<Outcome> Heartbeat::find_fault() {
  const Place& place = meeting_.place;
  const int64_t next = (place.rank + 1) % place.ranks;
  if (neighbour_.still_for(store_->add(concat("beats/", next), 0)) > (alarmed_ ? alarmed_patience : patience))
    return Outcome{failed, concat("Rank ", next,
                                  " no longer answers: its process, its machine or the network has failed.", way_out)};

  const auto since_beat = Clock::now() - std::exchange(last_beat_, Clock::now());
  const auto stalled =
      progress_.still_for(store_->add("progress", time_without_progress() <= since_beat + interval_ ? 1 : 0));
  if (stalled < timeout_ + (waiting ? alarmed_patience : 0s)) return std::nullopt;
  return Outcome{failed,
                 concat("Rank ", place.rank, " is still ", current_activity(),
                        ", and has made no progress within distributed.timeout (", timeout_.count(), " s).", way_out)};
}

void Heartbeat::beat() {
  store_->add(concat("beats/", meeting_.place.rank), 1);
  if (const auto fault = find_fault()) propose(*fault);
  const auto proposed = [&] {
    const std::scoped_lock lock(mutex_);
    return proposed_;
  }();
  if (proposed) store_->compareSet("verdict", "", concat(proposed->status, ' ', proposed->message));
  last_contact_ = Clock::now();
  if (store_->check({"verdict"})) obey(store_->get_to_str("verdict"));
}

// One process of each machine prints it. Rank 0 may hold the store, so it leaves last.
void Heartbeat::obey(const std::string& verdict) {
  const Place& place = meeting_.place;
  const std::string message = without_secrets(verdict.substr(verdict.find(' ') + 1));
  const bool prints = store_->add(concat("printed/", place.rank - place.local_rank), 1) == 1;
  log::status("");
  if (!message.empty()) prints ? log::error(message) : log::record(message);
  store_->add("left", 1);
  const auto deadline = Clock::now() + 2s;
  while (place.rank == 0 && store_->add("left", 0) < place.ranks && Clock::now() < deadline)
    std::this_thread::sleep_for(10ms);
  exit_with({.status = std::stoi(verdict), .message = message}, /*printed=*/true);
}

// The other thread may hang in a call to the store, as it does when a cable is pulled.
void Heartbeat::watch_store() const {
  for (auto before = Clock::now();; before = Clock::now()) {
    std::this_thread::sleep_for(100ms);
    // If this process was itself suspended, the other thread first needs its turn.
    if (Clock::now() - before > 1s) std::this_thread::sleep_for(alarmed_patience);
    if (Clock::now() - last_contact_.load() < (alarmed_ ? alarmed_patience : patience)) continue;
    const bool prints = meeting_.place.local_rank == 0 || meeting_.place.rank == 1;
    exit_with({failed, prints ? concat("Rank 0 no longer answers at ", meeting_.address,
                                       ": its process, its machine or the network has failed.", way_out)
                              : ""});
  }
}

}  // namespace gesso
