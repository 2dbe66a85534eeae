#include "report/pusher.h"

#include <gesso/log.h>

#include <condition_variable>
#include <fstream>
#include <mutex>
#include <set>
#include <thread>

#include "checkpoint/ledger.h"
#include "hub/destination.h"
#include "hub/exchange.h"
#include "util/progress.h"
#include "util/signals.h"
#include "util/system.h"
#include "util/text.h"
#include "util/watchdog.h"

namespace gesso {
namespace {

constexpr double seconds_between_lines = 30;

/// By step, the files below exports/ that the ledger lists and that are still there. A user's own files are not listed.
std::map<int64_t, std::set<fs::path>> exports_in(const fs::path& run) {
  std::map<int64_t, std::set<fs::path>> exports;
  for (const LedgerItem& item : parse_ledger(concat(std::ifstream(run / "ledger.jsonl").rdbuf()))) {
    if (*item.name.begin() != "exports") continue;
    std::vector<fs::path> names{item.name};
    for (const std::string& inner : item.files.value_or(std::vector<std::string>())) names.push_back(item.name / inner);
    for (const fs::path& name : names) {
      if (std::error_code absent; fs::is_regular_file(run / name, absent))
        exports[item.step].insert(name.lexically_relative("exports"));
    }
  }
  return exports;
}

/// "The export of step 4", "The exports of steps 2, 4".
std::string exports_of(const std::set<int64_t>& steps) {
  std::vector<std::string> numbers;
  numbers.reserve(steps.size());
  for (const int64_t step : steps) numbers.push_back(std::to_string(step));
  return (steps.size() == 1 ? "The export of step " : "The exports of steps ") + join_some(numbers, 10);
}

}  // namespace

class Pusher::Queue {
 public:
  explicit Queue(const Config::Output& output)
      : output_(output), destination_(output.hub.repo, output.hub.folder, output.hub.is_private) {}

  /// Before anything is queued.
  void prepare(bool creates) {
    try {
      if (!has_answered_) return;
      creates ? destination_.create() : static_cast<void>(destination_.check());
    } catch (const HubRefusal&) {
      throw;
    } catch (const Error& error) {
      has_answered_ = false;
      log::warn(without_secrets(concat(error.what(), " It is tried again at each export.")));
    }
  }

  [[noreturn]] void work() {
    std::unique_lock lock(mutex_);
    for (;; changed_.notify_all()) {
      changed_.wait(lock, [&] { return !waiting_.empty() && !stop_requested(); });
      const int64_t step = *(current_ = waiting_.extract(waiting_.begin()).value());
      lock.unlock();
      const std::string failure = attempt(step);
      lock.lock();
      current_.reset();
      failure.empty() ? waiting_.merge(failed_) : note_failure(step, failure);
    }
  }

  void add(int64_t step) {
    const std::scoped_lock lock(mutex_);
    known_.insert(step);
    failed_.erase(step);
    waiting_.insert(step);
    changed_.notify_all();
  }

  void add_unknown() {
    for (const auto& [step, files] : exports_in(output_.dir)) {
      if (!known_.contains(step)) add(step);
    }
  }

  bool lets_prune() {
    const auto exports = exports_in(output_.dir);
    if (std::ssize(exports) <= output_.keep_exports) return true;
    const int64_t oldest_kept = std::prev(exports.end(), output_.keep_exports)->first;
    std::unique_lock lock(mutex_);
    if (!wait_for_those_before(oldest_kept, lock)) return false;
    const std::set<int64_t> lost(failed_.begin(), failed_.lower_bound(oldest_kept));
    failed_.erase(failed_.begin(), failed_.lower_bound(oldest_kept));
    if (!lost.empty())
      log::warn(exports_of(lost) + " could not be pushed, and output.keep_exports now keeps only newer ones.");
    return true;
  }

  void finish() {
    std::unique_lock lock(mutex_);
    if (!wait_for_those_before(std::numeric_limits<int64_t>::max(), lock)) throw Stopped(stop_signal());
    if (failed_.empty()) return;
    throw std::runtime_error(concat("Training has finished, and its files are in ", output_.dir.string(), ". ",
                                    not_pushed(std::exchange(failed_, {})), " ", reason_, way_out()));
  }

  /// The run is ending early, and does not wait.
  void tell_what_is_left() {
    const std::scoped_lock lock(mutex_);
    failed_.merge(waiting_);
    if (current_) failed_.insert(*current_);
    if (!failed_.empty()) log::warn(not_pushed(failed_) + way_out());
  }

 private:
  std::string not_pushed(const std::set<int64_t>& steps) const {
    return concat(exports_of(steps), steps.size() == 1 ? " was" : " were", " not pushed to ", destination_.id(), ".");
  }

  std::string way_out() const {
    return "\nTo push what is missing, run the same command again, without any --new or --from, or: gesso train " +
           (output_.dir / "config.toml").string();
  }

  /// Returns why it failed, or nothing.
  std::string attempt(int64_t step) {
    try {
      const auto exports = exports_in(output_.dir);
      if (!exports.contains(step)) return "";  // the run has gone back to an earlier checkpoint
      const fs::path folder = output_.dir / "exports";
      std::deque<Outgoing> files;
      int64_t size = 0;
      for (const fs::path& name : exports.at(step)) {
        // A run folder may come from someone else.
        if (!is_within(folder / name, folder))
          fail((folder / name).string(), " is a link to a file elsewhere. Put that file in its place, or delete it.");
        size += files.emplace_back(folder / name, destination_.place_of(name), sent_).size();
      }
      sent_ = 0;
      size_ = size;
      if (destination_.push(files, concat("Add ", output_.name, " at step ", step)))
        log::info(
            concat("Pushed the export of step ", step, " to ", destination_.id(), " (", format_bytes(size), ")."));
      return "";
    } catch (const std::exception& error) {
      return without_secrets(error.what());
    }
  }

  // The others would most likely fail too, each after its retries, so only the newest stays in the queue.
  void note_failure(int64_t step, const std::string& reason) {
    if (!waiting_.contains(step)) failed_.insert(step);
    while (waiting_.size() > 1) failed_.insert(waiting_.extract(waiting_.begin()));
    if (stop_requested()) return;
    reason_ = reason;
    log::warn(concat(not_pushed({step}), " ", reason, " It is tried again after the next push that succeeds."));
  }

  // A transfer that stalls ends by itself, so the ranks' timeout must not end the run over it.
  bool wait_for_those_before(int64_t step, std::unique_lock<std::mutex>& lock) {
    const auto is_done = [&] {
      return current_.value_or(step) >= step && (waiting_.empty() || *waiting_.begin() >= step);
    };
    std::optional<Stopwatch> since_line;
    while (!changed_.wait_for(lock, std::chrono::milliseconds(100), is_done) && !stop_requested()) {
      note_progress();
      if (!current_ || (since_line && since_line->seconds() < seconds_between_lines)) continue;
      since_line.emplace();
      log::info(concat("Waiting for the push of step ", *current_, ": ", format_bytes(std::min<int64_t>(sent_, size_)),
                       " of ", format_bytes(size_), " sent."));
    }
    return !stop_requested() || (is_done() && failed_.empty());
  }

  const Config::Output output_;
  Destination destination_;
  bool has_answered_ = true;
  std::set<int64_t> known_;
  std::atomic<int64_t> sent_ = 0, size_ = 0;

  std::mutex mutex_;  ///< for those below
  std::condition_variable changed_;
  std::set<int64_t> waiting_, failed_;
  std::optional<int64_t> current_;
  std::string reason_;
};

// The thread may be in a request when the run ends, so it keeps the queue, and nothing waits for it.
Pusher::Pusher(const Config::Output& output) {
  if (output.hub.repo.empty()) return;
  const auto queue = std::make_shared<Queue>(output);
  queue->prepare(/*creates=*/false);
  std::thread(&Queue::work, queue).detach();
  queue_.reset(queue.get(), [](Queue* left) { left->tell_what_is_left(); });
}

void Pusher::open() const {
  if (queue_) queue_->prepare(/*creates=*/true);
}

void Pusher::push(int64_t step) const {
  if (queue_) queue_->add(step);
}

void Pusher::push_earlier() const {
  if (queue_) queue_->add_unknown();
}

bool Pusher::lets_prune() const { return !queue_ || queue_->lets_prune(); }

void Pusher::finish() const {
  if (queue_) queue_->finish();
}

}  // namespace gesso
