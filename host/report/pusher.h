#pragma once

#include <memory>

#include "config/config.h"

namespace gesso {

/// Pushes a run's exports to output.hub.repo, a commit for each step, from a thread of its own. A push that fails costs
/// a warning, and is tried again after the next that succeeds. The run's ledger says what an export consists of, and
/// the hub what it has already, so nothing else is kept between runs.
class Pusher {
 public:
  /// One that does nothing, as for the ranks after the first.
  Pusher() = default;
  /// Refuses what would make every push fail, and creates nothing. A hub that does not answer costs only a warning.
  explicit Pusher(const Config::Output& output);

  /// Creates the repository unless it exists, or refuses.
  void open() const;

  /// Queues the export of a step, which has just been written.
  void push(int64_t step) const;
  /// Queues the run folder's other exports. Files that the hub has are not sent again.
  void push_earlier() const;

  /// Waits until no export that output.keep_exports would delete is queued. False if a stop signal comes first.
  bool lets_prune() const;

  /// Waits for all that is queued. Throws `Stopped` on a signal, and a failure of the run if an export was not pushed.
  void finish() const;

 private:
  class Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace gesso
