#pragma once

#include <c10/core/Event.h>

#include <atomic>
#include <mutex>

#include "parallel/backends.h"
#include "util/outcome.h"

namespace gesso {

/// Watches over a run through the store, on threads of its own, and ends the process when the run ends. The first
/// rank to know why it does writes that to the store, so all of them exit alike. It is never destroyed.
///
/// Each rank listens to the next one only, so the store's load grows in line with their number.
class Heartbeat {
 public:
  Heartbeat(const StorePointer& store, const Meeting& meeting, std::chrono::seconds timeout);

  [[noreturn]] void end_run(const Outcome& outcome);

  /// After a collective has failed: waits to learn which rank is gone.
  [[noreturn]] void connection_failed(const std::string& why);

  /// NCCL's calls only queue work, so its errors have to be asked for, and it must be aborted before the process ends.
  void watch(const BackendPointer& nccl);
  /// Ends the run if one of those has failed, after which its results may be anything.
  void require_sound_gpu_links();
  /// The GPU's stream now waits for a collective. Until that is done, a stall is not this rank's fault.
  void note_gpu_waits(at::Device device);

  /// While this is set the rank is waiting for others, so a stall is not its fault.
  std::atomic<bool> waiting = false;

 private:
  using Clock = std::chrono::steady_clock;

  /// A counter in the store, and how long it has stood still.
  struct Watched {
    int64_t value = -1;
    Clock::time_point changed;

    Clock::duration still_for(int64_t now);
  };

  Outcome lost_connection(const std::string& why) const;
  bool gpu_link_failed() const;
  bool gpu_waits() const;
  [[noreturn]] void leave(const Outcome& outcome, bool printed) const;
  void beat();
  std::optional<Outcome> find_fault();
  void obey(const std::string& verdict);
  void watch_store() const;
  void propose(const Outcome& outcome);

  StorePointer store_;
  Meeting meeting_;
  std::chrono::seconds timeout_;
  std::chrono::milliseconds interval_;
  Watched neighbour_, progress_;
  Clock::time_point last_beat_ = Clock::now();
  std::atomic<Clock::time_point> last_contact_ = Clock::now();
  std::atomic<bool> alarmed_ = false;
  mutable std::mutex mutex_;
  std::vector<BackendPointer> gpu_links_;
  std::optional<c10::Event> collective_done_;
  Watched gpu_failure_;
  std::optional<Outcome> proposed_;
};

}  // namespace gesso
