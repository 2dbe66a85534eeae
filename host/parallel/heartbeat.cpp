#include "parallel/heartbeat.h"

#include <ATen/DeviceAccelerator.h>
#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>

#include <future>
#include <thread>

#include "util/system.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

using namespace std::chrono_literals;

/// The silence after which a rank counts as lost; and the same once a connection has failed.
constexpr auto patience = 20s;
constexpr auto alarmed_patience = 3s;
/// Shorter, so that the thread which watches the store does not take it for a loss.
constexpr auto time_to_abort = 2s;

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

Outcome Heartbeat::lost_connection(const std::string& why) const {
  return {failed, concat("Rank ", meeting_.place.rank, " lost its connection to another: ", why, way_out)};
}

void Heartbeat::connection_failed(const std::string& why) {
  alarmed_ = true;
  std::this_thread::sleep_for(3 * alarmed_patience);
  end_run(lost_connection(why));
}

void Heartbeat::watch(const BackendPointer& nccl) {
  const std::scoped_lock lock(mutex_);
  gpu_links_.push_back(nccl);
}

bool Heartbeat::gpu_link_failed() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(gpu_links_, [](const auto& link) { return link->getError() != c10d::ErrorType::SUCCESS; });
}

void Heartbeat::require_sound_gpu_links() {
  if (gpu_link_failed()) sleep_for_ever();  // until the other thread has found out why
}

void Heartbeat::note_gpu_waits(at::Device device) {
  c10::Event done(at::kCUDA);
  done.record(at::accelerator::getCurrentStream(device.index()));
  const std::scoped_lock lock(mutex_);
  collective_done_ = std::move(done);
}

bool Heartbeat::gpu_waits() const {
  const std::scoped_lock lock(mutex_);
  try {
    return collective_done_ && !collective_done_->query();
  } catch (const c10::Error&) {
    return false;  // its GPU has failed
  }
}

// A process cannot end while its GPU is in a collective, and aborting one can itself hang.
void Heartbeat::leave(const Outcome& outcome, bool printed) const {
  std::unique_lock lock(mutex_);
  std::packaged_task<void()> abort([links = outcome.status == done ? std::vector<BackendPointer>() : gpu_links_] {
    for (const BackendPointer& link : links) link->abort();
  });
  lock.unlock();
  const std::future<void> aborted = abort.get_future();
  std::thread(std::move(abort)).detach();
  aborted.wait_for(time_to_abort);
  exit_with(outcome, printed);
}

// One rank that is stuck soon stops all, so the run is stuck when none of them gets anything done.
std::optional<Outcome> Heartbeat::find_fault() {
  const Place& place = meeting_.place;
  const int64_t next = (place.rank + 1) % place.ranks;
  if (neighbour_.still_for(store_->add(concat("beats/", next), 0)) > (alarmed_ ? alarmed_patience : patience))
    return Outcome{failed, concat("Rank ", next,
                                  " no longer answers: its process, its machine or the network has failed.", way_out)};

  if (gpu_link_failed()) {
    alarmed_ = true;
    if (gpu_failure_.still_for(1) > 3 * alarmed_patience)
      return lost_connection("NCCL reports an error.\n" + nccl_advice(""));
  }

  const auto since_beat = Clock::now() - std::exchange(last_beat_, Clock::now());
  const auto stalled =
      progress_.still_for(store_->add("progress", time_without_progress() <= since_beat + interval_ ? 1 : 0));
  if (stalled < timeout_ || (stalled < timeout_ + alarmed_patience && (waiting || gpu_waits()))) return std::nullopt;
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
  last_contact_ = Clock::now();
  leave({.status = std::stoi(verdict), .message = message}, /*printed=*/true);
}

// The other thread may hang in a call to the store, as it does when a cable is pulled.
void Heartbeat::watch_store() const {
  for (auto before = Clock::now();; before = Clock::now()) {
    std::this_thread::sleep_for(100ms);
    // If this process was itself suspended, the other thread first needs its turn.
    if (Clock::now() - before > 1s) std::this_thread::sleep_for(alarmed_patience);
    if (Clock::now() - last_contact_.load() < (alarmed_ ? alarmed_patience : patience)) continue;
    const bool prints = meeting_.place.local_rank == 0 || meeting_.place.rank == 1;
    leave({failed, prints ? concat("Rank 0 no longer answers at ", meeting_.address,
                                   ": its process, its machine or the network has failed.", way_out)
                          : ""},
          /*printed=*/false);
  }
}

}  // namespace gesso
